"""A plan as a table, one line per case and layer."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding

from gemmexp.planning.plan import PlannedCase
from gemmexp.planning.routing import imbalance
from gemmexp.report.text import DETAILS, aligned, counted, figure, plain, work
from gemmexp.results.schema import Row
from gemmexp.spec.messages import Machine, Outcome

_IF_PRESENT = ("variant", "layer", "m", "n", "k", "groups")
_IF_VARYING = ("op", "model", "recipe", "layer_count", "tp", "ep", "routing", "bias", *DETAILS)
_NAMES = ("op", "model", "recipe", "variant", "layer", "routing")


def print_plan(cases: Sequence[Row], console: Console) -> None:
    """`cases` have the case columns, `flops`, `memory_bytes` and `keeps_16_bits`."""
    if quantized := [case for case in cases if not case["keeps_16_bits"]]:
        _print_table(quantized, console)
    # The jobs of a sweep over recipes share these.
    if kept := {tuple(case.values()): case for case in cases if case["keeps_16_bits"]}:
        console.print("These layers stay in 16 bits whatever the recipe, as in serving engines:")
        _print_table(list(kept.values()), console)
    distinct = len({case["case_id"] for case in cases})
    console.print(f"{counted(distinct, 'case')}. GB is the least device memory that each needs.")


def _print_table(cases: Sequence[Row], console: Console) -> None:
    """What all the cases share is said once, above the table."""
    values = {name: {case[name] for case in cases} - {None} for name in _IF_VARYING}
    shown = [*_IF_PRESENT, *(name for name in values if len(values[name]) > 1)]
    if any(case["tokens"] not in (None, case["m"]) for case in cases):
        shown.insert(0, "tokens")
    shown.sort(key=lambda name: name not in _NAMES)
    columns = {name: ["" if case[name] is None else plain(str(case[name])) for case in cases] for name in shown}
    columns["imbalance"] = [f"{imbalance(json.loads(case['splits'])):.2f}" if case["splits"] else "" for case in cases]
    columns["GFLOP"] = [figure(case["flops"] / 1e9) if case["flops"] else "" for case in cases]
    columns["GB"] = [figure(case["memory_bytes"] / 1e9, digits=2) for case in cases]
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    heading, *lines = aligned([[*filled], *zip(*filled.values(), strict=True)], [name not in _NAMES for name in filled])
    console.print(plain(", ".join(f"{name}={min(found)}" for name, found in values.items() if len(found) == 1)))
    console.out(f"\n{heading}", style="bold")
    console.file.write("".join(f"{line}\n" for line in (*lines, "")))


def print_skips(answers: Iterable[tuple[Machine, PlannedCase, Outcome]], console: Console) -> None:
    """Each reason once, with the number of cases that it covers and the first of them."""
    asked: Counter[tuple[str, str]] = Counter()
    skips: dict[str, dict[tuple[str, str], list[PlannedCase]]] = {}
    for machine, planned, outcome in answers:
        asked[machine.device, outcome.provider] += 1
        reasons = skips.setdefault(machine.device, {})
        if outcome.status != "ok":
            reasons.setdefault((outcome.provider, f"{outcome.status}: {outcome.reason}"), []).append(planned)
    for device, reasons in skips.items():
        console.print(f"\nOn {plain(device)}:", style="bold")
        for (provider, why), cases in reasons.items():
            first = cases[0].columns(cases[0].labels[0])
            some = f"{counted(len(cases), 'case')} ({work(first)}{', ...' if len(cases) > 1 else ''})"
            which = "every case" if len(cases) == asked[device, provider] else some
            console.print(Padding.indent(plain(f"{provider} would skip {which}: {why}"), 2))
        if not reasons:
            console.print("  no provider would skip a case")
