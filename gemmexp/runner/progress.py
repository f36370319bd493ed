"""Progress on stderr: a bar on a terminal or in a notebook, and one plain line per case in a log."""

import contextlib
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column

from gemmexp.planning.plan import PlannedCase
from gemmexp.report.text import make_console, plain, setting, work
from gemmexp.results.schema import FAILURES
from gemmexp.runner.runs import Run
from gemmexp.spec.messages import Outcome


class ProgressDisplay:
    """The first failure of each kind is shown at once, so that a user can stop early."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._failures_shown: set[tuple[str, str]] = set()

    def run_started(self, run: Run, index: int, runs: int | None) -> None:
        job = f" (trial {index + 1})" if runs is None else f" (job {index + 1} of {runs})" if runs > 1 else ""
        self._say(f"Run {run.manifest.run_id}{job}: {shlex.join(run.manifest.overrides) or 'the default config'}")

    def cases_planned(self, finished: int, total: int) -> None:
        self._bar.reset(self._task, total=total, completed=finished)
        if finished:
            self._say(f"Resuming: {finished} of {total} cases were already measured")

    def case_started(self, planned: PlannedCase) -> None:
        self._bar.update(self._task, description=work(planned.columns(planned.labels[0])))

    def case_finished(self, planned: PlannedCase, outcomes: Sequence[Outcome]) -> None:
        self._bar.advance(self._task)
        if self._bar.disable:
            task, case = self._bar.tasks[0], planned.columns(planned.labels[0])
            statuses = Counter(each.status for each in outcomes)
            tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
            name = ", ".join(filter(None, (work(case), setting(case))))
            self._say(f"[{task.completed}/{task.total}] {name}: {tally}")
        for outcome in outcomes:
            if outcome.status in FAILURES and (outcome.provider, outcome.status) not in self._failures_shown:
                self._failures_shown.add((outcome.provider, outcome.status))
                self._say(f"{outcome.provider}: {outcome.status}: {(outcome.reason or '')[:200]}")

    def compiling_started(self, cases: int, processes: int) -> None:
        self._say(f"Timing is paused: compiling the kernels of {cases} case(s) in {processes} process(es)")
        self.compiling_advanced(0, cases)

    def compiling_advanced(self, done: int, cases: int) -> None:
        self._bar.update(self._task, description=f"compiling ahead: {done} of {cases} cases")

    def compiling_finished(self, done: int, seconds: float) -> None:
        self._say(f"Compiled ahead for {done} case(s) in {seconds:.0f} s; timing goes on")

    def _say(self, line: str) -> None:
        say(line, self._bar.console)


def say(line: str, console: Console | None = None) -> None:
    # A closed terminal or a full log must not end the measuring. On a closed pipe, rich raises SystemExit.
    with contextlib.suppress(OSError, SystemExit):
        (console or make_console(stderr=True)).print(plain(line), soft_wrap=True)


@contextlib.contextmanager
def showing_progress(bar: bool = True) -> Iterator[ProgressDisplay]:
    console = make_console(stderr=True)
    display = Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
        BarColumn(bar_width=14),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(compact=True),
        console=console,
        expand=True,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (bar and console.is_interactive),
    )
    with contextlib.nullcontext() if display.disable else display:
        yield ProgressDisplay(display)
