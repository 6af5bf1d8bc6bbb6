"""`wikibridge check-config`: succeeds only if `serve` would accept the file."""

import argparse
import os
import sys

from wikibridge.cli.client import print_json
from wikibridge.config import load_settings, show_settings
from wikibridge.daemon.plugins import plugin_warnings
from wikibridge.daemon.preflight import login_host_warnings, preflight
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("file", nargs="?", metavar="FILE", help="default: the one that serve reads")
    which.add_argument("--config", metavar="FILE", help="the same as FILE")
    parser.add_argument("--show", action="store_true", help="print the settings that it gives")
    parser.add_argument("--json", action="store_true", help="print them and the warnings as JSON")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args.file or args.config)
    for warning in settings.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    doubts = [*plugin_warnings(preflight(settings)), *login_host_warnings(settings)]
    for warning in doubts:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    warnings = [*settings.warnings, *doubts]
    if args.json:
        print_json({"settings": dict(show_settings(settings)), "warnings": warnings})
    elif args.show:
        for name, value in show_settings(settings):
            print(printable(f"{name:<27} {value}".rstrip()))
    elif not os.path.exists(settings.path):
        print("there is no maui.cfg, so serve would schedule this machine with the defaults")
    else:
        count = len(warnings)
        remark = f", with {count} warning{'s' * (count > 1)}" if count else ""
        print(printable(f"{settings.path} is accepted{remark}"))
    return 0
