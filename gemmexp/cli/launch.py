"""Give Hydra a command that has been checked, and gather what its jobs did."""

import contextlib
import functools
import pickle
import secrets
import shutil
import time
import traceback
from concurrent.futures import BrokenExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gemmexp.cli.task import WANTED, Task
from gemmexp.config.compose import Command, Composer, is_basic
from gemmexp.config.hydra_state import Borrowed, call_main
from gemmexp.config.launcher import GROUP, launcher_device
from gemmexp.config.overrides import literal
from gemmexp.runner.capturing import capture
from gemmexp.runner.handle import Stopped
from gemmexp.runner.interrupts import raise_on_signal, stop_on_signal
from gemmexp.runner.journal import Journal
from gemmexp.runner.progress import say, showing_progress
from gemmexp.runner.resume import runs_of
from gemmexp.runner.runs import CONTROLS, JOURNAL, Run, check_output, record_runs
from gemmexp.runner.supervisor import Summary, Supervisor
from gemmexp.spec.errors import InputError

_STOP_WAIT_S = 30
_OWN_CALLBACK = f"++hydra.callbacks.gemmexp._target_={Borrowed.__module__}.{Borrowed.__name__}"
_PLUGIN_ERRORS = (HydraException, OmegaConfBaseException, BrokenExecutor, OSError, ValueError, AssertionError)


def launch(command: Command) -> Summary:
    """Raises InputError only before anything has been measured."""
    first, hydra, lines = command.jobs[0], command.config.hydra, command.lines
    if command.searching and first.settings.resume:
        raise InputError("a search cannot go on choosing jobs; resume=RUN alone finishes those that it began")
    runs = runs_of(command.jobs, command.multirun)
    ids = [] if command.searching else [run.manifest.run_id for run in runs]
    if first.settings.resume and first.typed <= CONTROLS:
        lines = [*(line for line in lines if not line.startswith("resume=")), f"resume={','.join(ids)}"]
    task = Task(command.library, first.config_dir, command.unswept, ids, runs[0].manifest.sweep_id)
    # A launcher that is typed is used even for one job, for which Hydra wants -m.
    elsewhere = not is_basic(hydra.launcher) and (command.multirun or GROUP in command.overrides)
    flag = "--multirun" if command.multirun or elsewhere or len(runs) > 1 else "--run"
    lines = [flag, f"--config-name={hydra.job.config_name}", *lines, _OWN_CALLBACK]
    summary = Summary()
    try:
        with raise_on_signal(hangup=not elsewhere):
            (_elsewhere if elsewhere else _here)(command, lines, runs, task, summary)
    except (KeyboardInterrupt, Stopped):
        summary.interrupted = True
    except _PLUGIN_ERRORS as error:
        problem = str(error) or "".join(traceback.format_exception(error, limit=-1)[-2:])  # a bare assertion's line
        summary.problems.append(" ".join(problem.split()))
    if task.notes:
        _gather(task.notes, summary)
    if summary.problems and not summary.runs:
        raise InputError(summary.problems[0])
    return summary


def _here(command: Command, lines: list[str], runs: list[Run], task: Task, summary: Summary) -> None:
    capture(run.job for run in runs)  # It draws a bar of its own, so it comes first.
    with showing_progress() as progress, Supervisor(summary, progress) as supervisor, TemporaryDirectory() as scratch:
        if _names_hydras_folder(command) or _settings(command) != _default_settings():
            _place(command, lines, runs[0])
        else:
            lines += [f"hydra.{kind}.dir={literal(scratch)}" for kind in ("run", "sweep")]
            lines += [f"hydra.{key}=null" for key in ("output_subdir", "job_logging.root", "hydra_logging.root")]
        with stop_on_signal(supervisor.stop):
            supervisor.open(runs) if command.searching else supervisor.begin(runs)
        task.supervisor = supervisor
        call_main(task, lines, command.library, command.cache)


def _elsewhere(command: Command, lines: list[str], runs: list[Run], task: Task, summary: Summary) -> None:
    hydra, folder, waiting = command.config.hydra, _place(command, lines, runs[0]), contextlib.ExitStack()
    name, plugin = hydra.runtime.choices[GROUP], hydra.launcher._target_
    task.notes, task.requeues = folder / f".gemmexp-{secrets.token_hex(4)}", "submitit" in plugin
    task.device = launcher_device(command.library, name)
    if plugin.endswith("SlurmLauncher") and not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH; submit from a Slurm login node")
    # Local jobs that ran together would share a GPU, and spoil each other's times.
    if plugin.endswith("LocalLauncher") and not command.searching and hydra.sweeper.max_batch_size is None:
        lines.append("hydra.sweeper.max_batch_size=1")
    if not command.searching:
        record_runs(runs)
        summary.runs = runs
    task.notes.mkdir(parents=True)
    (task.notes / WANTED).touch()
    own = [each.line for key, each in command.overrides.items() if key.startswith(("hydra.launcher", "hydra.se"))]
    summary.resume_with = (f"{GROUP}={name}", *own, *command.jobs[0].flags[: 2 * bool(task.config_dir)])
    if task.requeues:
        from gemmexp.runner.submission import through_submitit

        if _settings(command)["launcher"]["submitit_folder"] == "${hydra.sweep.dir}/.submitit/%j":
            lines.append("hydra.launcher.submitit_folder='${hydra.sweep.dir}/%j'")
        waiting.enter_context(through_submitit(summary.problems, task.notes / WANTED))
        say(f"Submitting {task.sweep_id or task.run_ids[0]} with {name}; the jobs' logs are in {folder}")
    with waiting:
        call_main(task, lines, command.library, command.cache)


def _place(command: Command, lines: list[str], first: Run) -> Path:
    """Hydra's folder. The default one is renamed after the run or sweep, unless a job's config has its path."""
    kind = "sweep" if "--multirun" in lines else "run"
    folder = command.folder(kind)
    if "${gemmexp.output:launches}" in _settings(command)[kind]["dir"] and not _names_hydras_folder(command):
        name = f"{first.manifest.sweep_id or first.manifest.run_id}-{secrets.token_hex(2)}"
        folder = first.job.settings.output_path / "launches" / name
        lines.append(f"hydra.{kind}.dir={literal(str(folder))}")
    check_output(folder)
    return folder


def _names_hydras_folder(command: Command) -> bool:
    return any("/launches/" in job.composed_yaml for job in command.jobs)


def _settings(command: Command) -> Any:
    """Hydra's, unresolved, and without those that only say which jobs there are."""
    node: Any = OmegaConf.to_container(command.config.hydra)
    node["sweeper"]["params"] = node["job"]["override_dirname"] = node["job"]["config_name"] = None
    return node | dict.fromkeys(("mode", "searchpath", "overrides", "runtime"))


@functools.cache
def _default_settings() -> Any:
    return _settings(Composer().command([]))


def _gather(notes: Path, summary: Summary) -> None:
    """A job that was told to stop holds its journal until it has published its rows. One that was killed has not."""
    deadline_s = time.monotonic() + _STOP_WAIT_S
    for run in summary.runs if summary.interrupted or summary.problems else ():
        while (run.folder / JOURNAL).exists() and time.monotonic() < deadline_s:
            with contextlib.suppress(InputError):
                with contextlib.suppress(OSError), contextlib.closing(Journal(run.folder / JOURNAL)) as journal:
                    journal.publish(run.results_file)
                break
            time.sleep(0.1)
    ended = [pickle.loads(file.read_bytes()) for file in sorted(notes.glob("*.pickle"))]
    runs = (*summary.runs, *(run for each in ended for run in each.runs))
    summary.runs = list({run.manifest.run_id: run for run in runs}.values())
    summary.problems += [problem for each in ended for problem in each.problems]
    shutil.rmtree(notes, ignore_errors=True)
