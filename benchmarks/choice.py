"""Runs the measurements that the command line names."""

import argparse


def run_chosen(description, *measures):
    by_name = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("measures", nargs="+", choices=by_name)
    for name in parser.parse_args().measures:
        by_name[name]()
