"""`gemmexp plan`: list the cases at full size, without measuring or writing anything."""

import json
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gemmexp.cli.run import checked_command
from gemmexp.config.job import Job
from gemmexp.planning.ops import flops, least_memory, nbytes
from gemmexp.planning.plan import Label, PlannedCase, plan
from gemmexp.spec.errors import InputError

if TYPE_CHECKING:
    from gemmexp.results.schema import Row


def execute(options: Namespace) -> int:
    plans = [(job, plan(job)) for job in checked_command(options).jobs]
    rows = [
        planned.columns(label) | planned.marks | _work(planned, label)
        for _, cases in plans
        for planned in cases
        for label in planned.labels
    ]
    # Only a worker can ask, which takes seconds: so only where the command line has added an option.
    if added := [job for job, _ in plans if any(re.match(r"\++provider\.", line) for line in job.overrides)]:
        from gemmexp.runner.screening import check_providers

        check_providers(added)
    if options.format == "json":
        print("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    else:
        _print_tables(plans, rows)
    return 0


def _print_tables(plans: Sequence[tuple[Job, list[PlannedCase]]], rows: list["Row"]) -> None:
    # These load pyarrow, which JSON does not need and which takes as long as planning thousands of cases.
    from gemmexp.report.plan_table import print_plan, print_skips
    from gemmexp.report.text import make_console, plain
    from gemmexp.runner.options import ProviderRefused
    from gemmexp.runner.screening import screen

    console = make_console()
    print_plan(rows, console)
    labels = (label for _, cases in plans for planned in cases for label in planned.labels)
    for warning in dict.fromkeys(warning for label in labels for warning in label.warnings):
        console.print(f"Warning: {warning}", style="yellow")
    try:
        print_skips(screen(plans), console)
    except ProviderRefused:
        raise
    except InputError as error:
        # Planning on a cluster's login node is not a mistake.
        console.print(plain(f"The providers were not asked what they would skip: {error}"))


def _work(planned: PlannedCase, label: Label) -> "Row":
    case = planned.case
    return {
        "flops": flops(case) or None,
        "bytes": nbytes(case),
        "memory_bytes": least_memory(case),
        "keeps_16_bits": label.shard.keeps_16_bits,
    }
