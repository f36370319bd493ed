"""`gemmexp report`: show earlier results."""

from argparse import Namespace

from gemmexp.config.errors import InputError
from gemmexp.report.table import print_results
from gemmexp.report.text import make_console
from gemmexp.results.store import load


def execute(options: Namespace) -> int:
    runs = options.runs or ["last"]
    table = load(*runs, output_dir=options.output_dir)
    if not len(table):
        raise InputError(f"there are no results in {' or '.join(runs)}")
    print_results(table, make_console())
    return 0
