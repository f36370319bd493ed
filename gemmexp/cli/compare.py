"""`gemmexp compare`: say what became faster or slower between two runs."""

import sys
from argparse import Namespace

from gemmexp.cli import EXIT_FAILED
from gemmexp.report.changes import comparison_markdown
from gemmexp.results.comparison import compare
from gemmexp.results.store import load
from gemmexp.spec.errors import InputError


def execute(options: Namespace) -> int:
    names = options.before, options.after
    before, after = (load(name, output_dir=options.output_dir) for name in names)
    if not (len(before) and len(after)):
        raise InputError(f"there are no results in {names[bool(len(before))]}")
    found = compare(before, after, options.allow_mixed)
    sys.stdout.write(comparison_markdown(found, names, options.fail_above))
    return EXIT_FAILED if options.fail_above is not None and found.fails(options.fail_above) else 0
