"""`gemmexp plan`: list the cases at full size, without measuring or writing anything."""

import json
from argparse import Namespace

from gemmexp.cli.run import jobs_of
from gemmexp.config.errors import InputError
from gemmexp.planning.memory import least_memory
from gemmexp.planning.ops import flops, nbytes
from gemmexp.planning.plan import Label, PlannedCase, plan
from gemmexp.report.plan_table import print_plan, print_skips
from gemmexp.report.text import make_console, plain
from gemmexp.results.schema import Row
from gemmexp.runner.screening import screen


def execute(options: Namespace) -> int:
    plans = [(job, plan(job)) for job in jobs_of(options)[0]]
    rows = [
        planned.columns(label) | _work(planned, label)
        for _, cases in plans
        for planned in cases
        for label in planned.labels
    ]
    if options.format == "json":
        print("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
        return 0
    console = make_console()
    print_plan(rows, console)
    labels = (label for _, cases in plans for planned in cases for label in planned.labels)
    for warning in dict.fromkeys(warning for label in labels for warning in label.warnings):
        console.print(f"Warning: {warning}", style="yellow")
    try:
        print_skips(screen(plans), console)
    except InputError as error:
        # Planning on a cluster's login node is not a mistake.
        console.print(plain(f"The providers were not asked what they would skip: {error}"))
    return 0


def _work(planned: PlannedCase, label: Label) -> Row:
    case = planned.case
    return {
        "flops": flops(case) or None,
        "bytes": nbytes(case),
        "memory_bytes": least_memory(case),
        "keeps_16_bits": label.shard.keeps_16_bits,
    }
