"""`gemmexp plan`: list the cases at full size, without measuring or writing anything."""

import json
from argparse import Namespace

from gemmexp.cli.run import jobs_of
from gemmexp.planning.ops import flops, nbytes
from gemmexp.planning.plan import plan
from gemmexp.report.plan_table import print_plan
from gemmexp.report.text import make_console


def execute(options: Namespace) -> int:
    cases = [
        planned.columns(label) | {"flops": flops(planned.case), "bytes": nbytes(planned.case)}
        for job in jobs_of(options)
        for planned in plan(job)
        for label in planned.labels
    ]
    if options.format == "json":
        print("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]")
    else:
        print_plan(cases, make_console())
    return 0
