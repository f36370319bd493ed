"""The default command, and `gemmexp.run`: compose, measure, show."""

import os
import shlex
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from gemmexp.cli import EXIT_FAILED, EXIT_INTERRUPTED
from gemmexp.cli.arguments import parse
from gemmexp.config.compose import Composer
from gemmexp.config.job import Job
from gemmexp.planning.plan import checked

if TYPE_CHECKING:
    import pyarrow as pa

    from gemmexp.cli.ending import Ending


def run(*overrides: str | os.PathLike[str]) -> "pa.Table":
    """Do what the command line does with these arguments, flags included, and return the rows.

    A provider's failure is a row, not an exception. Bad input raises ValueError before anything runs. An interrupt
    raises KeyboardInterrupt, and results that cannot be written OSError, once the finished rows have been kept.
    """
    options = parse(["run", *map(str, overrides)])
    ending = _measure(jobs_of(options), options.multirun)
    if ending.summary.interrupted:
        raise KeyboardInterrupt
    if ending.summary.problems:
        raise OSError("; ".join(ending.summary.problems))
    return ending.table()


def execute(options: Namespace) -> int:
    jobs = jobs_of(options)
    if options.cfg:
        sys.stdout.write("---\n".join(f"# {shlex.join(job.overrides)}\n{job.composed_yaml}" for job in jobs))
        return 0
    ending = _measure(jobs, options.multirun)
    return EXIT_INTERRUPTED if ending.summary.interrupted else EXIT_FAILED if ending.failed else 0


def jobs_of(options: Namespace) -> list[Job]:
    """Every job that the arguments ask for, validated."""
    return checked(Composer(options.config_dir).jobs(options.overrides, options.multirun))


def _measure(jobs: list[Job], sweep: bool) -> "Ending":
    # Arrow and rich load only now, which keeps a config error quick.
    from gemmexp.cli.ending import Ending
    from gemmexp.cli.progress import showing_progress
    from gemmexp.runner.supervisor import supervise

    with showing_progress() as observer:
        ending = Ending(supervise(jobs, sweep, observer))
    ending.show()
    return ending
