"""`wikibridge check-config`: succeeds only if `serve` would accept the file."""

import argparse
import os
import sys
from collections.abc import Iterable

from wikibridge.cli.client import print_json
from wikibridge.config import ConfigError, load_settings, locate, show_settings
from wikibridge.config.differences import differences_from_maui
from wikibridge.daemon.login_host import refuse_login_host
from wikibridge.daemon.one_host import one_host_warnings
from wikibridge.daemon.plugins import plugin_warnings
from wikibridge.daemon.preflight import (
    agent_warnings,
    login_host_warnings,
    preflight,
    program_warnings,
    statistics_warnings,
)
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("file", nargs="?", metavar="FILE", help="default: the one that serve reads")
    which.add_argument("--config", metavar="FILE", help="the same as FILE")
    parser.add_argument("--show", action="store_true", help="print the settings that it gives")
    parser.add_argument("--json", action="store_true", help="print them and the warnings as JSON")


def run(args: argparse.Namespace) -> int:
    path = args.file or args.config
    try:
        settings = load_settings(path)
        warnings = [*settings.warnings, *differences_from_maui(settings)]
        _warn(warnings)
        plugins = preflight(settings)
    except ConfigError as error:
        refuse_login_host(locate(path))
        _warn(error.warnings)
        raise
    doubts = [*plugin_warnings(plugins), *login_host_warnings(settings), *agent_warnings(settings)]
    doubts += [*one_host_warnings(settings), *program_warnings(settings)]
    doubts += statistics_warnings(settings)
    _warn(doubts)
    warnings += doubts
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


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
