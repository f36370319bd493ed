"""The default command, and `gemmexp.run`: compose, measure, show."""

import os
import shlex
import sys
import threading
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gemmexp.cli import EXIT_FAILED, EXIT_INTERRUPTED
from gemmexp.cli.arguments import parse
from gemmexp.config.compose import Composer
from gemmexp.config.job import Job
from gemmexp.config.launcher import Launcher, split_launcher
from gemmexp.planning.plan import checked
from gemmexp.runner.interrupts import stop_before_requeue
from gemmexp.spec.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from gemmexp.cli.ending import Ending


def run(*overrides: str | os.PathLike[str]) -> "pa.Table":
    """Do what the command line does with these arguments, flags included, and return the rows.

    A provider's failure is a row, not an exception. Bad input raises ValueError before anything runs. An interrupt
    raises KeyboardInterrupt, and results that cannot be written OSError, once the finished rows have been kept.
    """
    options = parse(["run", *map(str, overrides)])
    if options.cfg:
        raise InputError("--cfg prints a config and measures nothing, so it is only for the command line")
    return _rows(_measure(*jobs_of(options), options.multirun))


def execute(options: Namespace) -> int:
    jobs, launcher = jobs_of(options)
    if options.cfg:
        sys.stdout.write("---\n".join(f"# {shlex.join(job.overrides)}\n{job.composed_yaml}" for job in jobs))
        return 0
    ending = _measure(jobs, launcher, options.multirun)
    return EXIT_INTERRUPTED if ending.summary.interrupted else EXIT_FAILED if ending.failed else 0


def checked_jobs(options: Namespace) -> list[Job]:
    """Every job that a subcommand's arguments ask for, validated."""
    return jobs_of(options)[0]


def measure(jobs: list[Job]) -> "pa.Table":
    """Measure `jobs` from this process, showing progress but no table, and return the rows. Raises as `run` does."""
    from gemmexp.cli.ending import Ending
    from gemmexp.cli.progress import showing_progress
    from gemmexp.runner.supervisor import supervise

    with showing_progress() as observer:
        return _rows(Ending(supervise(jobs, len(jobs) > 1, observer)))


def _rows(ending: "Ending") -> "pa.Table":
    if ending.summary.interrupted:
        raise KeyboardInterrupt
    if ending.summary.problems:
        raise OSError("; ".join(ending.summary.problems))
    return ending.table()


def jobs_of(options: Namespace) -> tuple[list[Job], Launcher | None]:
    """Every job that the arguments ask for, validated, and the launcher that is to run them."""
    composer = Composer(options.config_dir)
    overrides, launcher = split_launcher(options.overrides, composer.library)
    return checked(composer.jobs(overrides, options.multirun)), launcher


def _measure(jobs: list[Job], launcher: Launcher | None, sweep: bool, stop: threading.Event | None = None) -> "Ending":
    # Arrow and rich load only now, which keeps a config error quick.
    from gemmexp.cli.ending import Ending
    from gemmexp.cli.progress import say, showing_progress
    from gemmexp.runner.supervisor import supervise

    if launcher:
        from gemmexp.runner.submission import submit

        summary = submit(jobs, sweep, launcher, _launched, say)
    else:
        with showing_progress() as observer:
            summary = supervise(jobs, sweep, observer, stop)
    ending = Ending(summary)
    ending.show()
    return ending


def _launched(overrides: Sequence[str]) -> list[str]:
    """What a launcher's job does. Returns what kept its run from finishing."""
    stop = threading.Event()
    try:
        with stop_before_requeue(stop):
            summary = _measure(checked(Composer().jobs(overrides)), None, False, stop).summary
    except InputError as error:
        print(f"gemmexp: {error}", file=sys.stderr)
        return [str(error)]
    if summary.interrupted:
        # Returning would report the job as finished, though Slurm may yet requeue it.
        sys.exit(EXIT_INTERRUPTED)
    return summary.problems
