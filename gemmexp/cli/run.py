"""The default command, and `gemmexp.run`: check the whole command, have Hydra run it, and show one table."""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.utils import env_override

from gemmexp.cli import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED
from gemmexp.cli.arguments import PRINTING, parse
from gemmexp.config.compose import Command, Composer
from gemmexp.config.hydra_state import call_main
from gemmexp.config.job import key_of
from gemmexp.config.validation import displaced, explained
from gemmexp.planning.plan import checked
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
    if flags := _printing(options):
        raise InputError(f"{flags[0].partition('=')[0]} only prints, so it is for the command line")
    return _measure(options).complete_table()


def execute(options: Namespace) -> int:
    if flags := _printing(options):
        try:
            _print(options, flags)
        except SystemExit as stop:
            return EXIT_BAD_INPUT if stop.code else 0
        return 0
    ending = _measure(options)
    return EXIT_INTERRUPTED if ending.summary.interrupted else EXIT_FAILED if ending.failed else 0


def checked_command(options: Namespace) -> Command:
    """With every job that the arguments ask for, validated."""
    command = Composer(options.config_dir, options.config_name).command(options.overrides, options.multirun)
    checked(command.jobs)
    return command


def _measure(options: Namespace) -> "Ending":
    command = checked_command(options)
    # Arrow and rich load only now, which keeps a config error quick.
    from gemmexp.cli.ending import Ending
    from gemmexp.cli.launch import launch

    (ending := Ending(launch(command))).show()
    return ending


def _printing(options: Namespace) -> list[str]:
    given = {flag: getattr(options, flag[2:].replace("-", "_")) for flag in PRINTING}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items() if value]


def _print(options: Namespace, flags: list[str]) -> None:
    """Hydra answers these flags itself."""
    if (options.resolve or options.package) and not options.cfg:
        raise InputError("--resolve and --package go with --cfg job, --cfg hydra or --cfg all")
    if options.hydra_help or options.shell_completion:
        # Hydra completes a line of its own flags and overrides, and complains of any other word.
        line = re.sub(r" (run|plan|tune|--(format|output)[ =]+\S+)(?= )", "", os.environ.get("COMP_LINE", ""))
        if re.match(r"\S+ +[a-z]+ ", line):
            return None
        folder = re.search(r" (?:--config-dir|-cd)[ =]+(\S+) ", line)
        with env_override({"COMP_LINE": line}), explained({}):
            library = Composer(Path(folder[1]) if folder else options.config_dir).library
            return call_main(print, [*flags, *options.overrides], library, {})
    command = checked_command(options)
    flags.append(f"--config-name={command.config.hydra.job.config_name}")
    for index, lines in enumerate(command.each_job if options.multirun else [command.unswept]):
        if options.multirun:
            print("---\n" * bool(index) + f"# {shlex.join(lines)}")
        cleared = [f"{key}=null" for key in displaced(set(map(key_of, lines)))]
        with explained({}):
            call_main(print, [*flags, *lines, *cleared], command.library, {})
