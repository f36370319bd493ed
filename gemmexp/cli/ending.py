"""What is said when a run or sweep ends: one table, where the rows are, and how to go on."""

import shlex
from collections import Counter
from pathlib import Path

import pyarrow as pa

from gemmexp.config.overrides import quote
from gemmexp.report.table import print_results
from gemmexp.report.text import counted, make_console, plain
from gemmexp.results.schema import FAILURES, SCHEMA
from gemmexp.results.store import load, read_frame
from gemmexp.runner.supervisor import Summary

MOST_ROWS_SHOWN = 5000


class Ending:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._files = [run.results_file for run in summary.runs if run.results_file.exists()]
        rows = read_frame(self._files, ("status", "is_baseline"))
        self._statuses: Counter[str] = Counter(rows["status"])
        # A baseline alone answers nothing, unless it is all that was asked for.
        if any(run.job.settings.provider for run in summary.runs):
            rows = rows.filter(is_baseline=False)
        self._measured = "ok" in rows["status"].to_list()

    @property
    def failed(self) -> bool:
        return bool(self.summary.problems) or not self._measured or any(self._statuses[name] for name in FAILURES)

    def table(self) -> pa.Table:
        return load(*self._files) if self._files else SCHEMA.empty_table()

    def complete_table(self) -> pa.Table:
        """Raises what kept the runs from finishing."""
        if self.summary.interrupted:
            raise KeyboardInterrupt
        if self.summary.problems:
            raise OSError("; ".join(self.summary.problems))
        return self.table()

    def show(self) -> None:
        if not self.summary.runs:
            return
        console, errors = make_console(), make_console(stderr=True)
        first = self.summary.runs[0]
        name = first.manifest.sweep_id if len(self.summary.runs) > 1 else first.manifest.run_id
        output = _shortened(first.job.settings.output_path)
        rows = self._statuses.total()
        if rows > MOST_ROWS_SHOWN:
            command = shlex.join(["gemmexp", "report", str(name), "--output-dir", str(output)])
            console.print(f"The table is long; to see it: {command}", soft_wrap=True)
        elif rows:
            print_results(self.table(), console)
        if rows:
            tally = ", ".join(f"{count:,} {status}" for status, count in self._statuses.most_common())
            places = self._files if len(self._files) == 1 else dict.fromkeys(file.parent for file in self._files)
            console.print(f"\n{name}: {counted(rows, 'row')} ({tally})", soft_wrap=True)
            console.print(f"Results: {', '.join(str(_shortened(place)) for place in places)}", soft_wrap=True)
        for run in self.summary.runs:
            if (run.folder / "worker.log").exists() and self.failed:
                console.print(f"What the workers printed: {_shortened(run.folder / 'worker.log')}", soft_wrap=True)
        for problem in self.summary.problems:
            errors.print(f"gemmexp: {plain(problem)}", style="red", soft_wrap=True)
        if self.summary.interrupted or self.summary.problems:
            elsewhere = [] if output == Path("outputs") else [f"output_dir={quote(str(output))}"]
            command = shlex.join(["python", "-m", "gemmexp", f"resume={name}", *elsewhere, *self.summary.resume_with])
            opening = "Interrupted. " if self.summary.interrupted else ""
            errors.print(f"{opening}The finished cases are kept; to measure the rest: {command}", soft_wrap=True)
        elif not self._measured:
            errors.print("gemmexp: none of the providers could be measured", style="red")


def _shortened(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
