"""`gemmexp tune`: an ordinary run of all our configs, whose winners are stored for the GPU that it ran on."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gemmexp.cli import EXIT_FAILED
from gemmexp.cli.ending import Ending
from gemmexp.cli.launch import launch
from gemmexp.cli.run import checked_command
from gemmexp.config.compose import is_basic
from gemmexp.config.job import Job, key_of
from gemmexp.planning.ops import OPS
from gemmexp.report.document import Chapter, Grid
from gemmexp.report.terminal import print_chapters
from gemmexp.report.text import make_console
from gemmexp.results.schema import FAILURES
from gemmexp.results.tuning import Winner, winners
from gemmexp.runner.host import usable_cores
from gemmexp.runner.progress import say
from gemmexp.runner.runs import CONTROLS
from gemmexp.spec.errors import InputError
from gemmexp_kernels.matmul import tables

_OWN = "provider.gemmexp"
_ALL_CONFIGS = ("provider=[gemmexp]", f"{_OWN}.config=all", "baseline=false")
_HEADINGS = ("GEMM", "M x N x K", "fastest config", "µs", "next")


def execute(options: Namespace) -> int:
    # So that the arguments of any run can be given as they are.
    if not _only_resumes(map(key_of, options.overrides)):
        options.overrides = [*_ALL_CONFIGS, *(each for each in options.overrides if not _is_for_a_peer(key_of(each)))]
    command = checked_command(options)
    if command.searching or not is_basic(command.config.hydra.launcher):
        raise InputError("tune tries every config on this machine's GPU, so it takes no launcher or sweeper")
    command.jobs = [_for_tuning(job) for job in command.jobs]
    if options.output and options.output.exists() and not options.output.is_dir():
        raise InputError(f"--output names the folder for the table, and {options.output} is a file")
    rows = Ending(launch(command)).complete_table()
    if not (by_gpu := winners(rows)):
        reasons = dict.fromkeys(filter(None, rows["reason"].to_pylist()))
        say(f"gemmexp: no config was timed, so nothing is stored: {'; '.join(list(reasons)[:3])}")
        return EXIT_FAILED
    for gpu, found in by_gpu.items():
        path = options.output / tables.file_name(gpu) if options.output else tables.users_file(gpu)
        _store(gpu, found, path)
        grid = Grid("", _HEADINGS, (False, False, False, True, True), [_line(winner) for winner in found])
        print_chapters([Chapter(gpu, [f"Stored in {path}"], [grid])], make_console())
    return EXIT_FAILED if set(rows["status"].to_pylist()) & set(FAILURES) else 0


def _only_resumes(keys: Iterable[str]) -> bool:
    return {"resume"} <= set(keys) <= CONTROLS


def _is_for_a_peer(key: str) -> bool:
    return key.split(".")[0] == "provider" and not key.startswith(f"{_OWN}.")


def _for_tuning(job: Job) -> Job:
    """A variant gives way to the GEMMs that it launches. The overrides follow, as a resumed run is made from them."""
    settings, op = job.settings, OPS[job.settings.op]
    if _only_resumes(job.typed):
        return job
    if settings.device == ("cpu",):
        raise InputError("there is nothing to tune on device=cpu, which has only the reference GEMM")
    asked = settings.variant or tuple(op.variants)[:1]
    gemms = [(name,) if op[name].gemms is None else op[name].gemms or () for name in asked]
    if not (variants := tuple(dict.fromkeys(name for names in gemms for name in names))):
        raise InputError(f"op={settings.op} variant={','.join(asked)} has no GEMM to tune")
    device = ("cuda",) if settings.device == ("auto",) else settings.device
    # Each case has dozens of kernels to compile, more than `auto` foresees.
    processes = usable_cores() if settings.compile_ahead == "auto" else settings.compile_ahead
    added = (f"variant=[{','.join(variants)}]", f"device=[{','.join(device)}]")
    kept = (each for each in job.overrides if key_of(each) not in ("variant", "device"))
    job = replace(job, overrides=(*kept, *added))
    return job.with_settings(variant=variants, device=device, compile_ahead=processes)


def _store(gpu: str, found: list[Winner], path: Path) -> None:
    try:
        table = _earlier(gpu, path)
        for winner in found:
            table.setdefault(winner.kind, {})[winner.problem] = winner.config
        tables.write(path, gpu, table)
    except OSError as error:
        again = "`gemmexp tune resume=last --output FOLDER` stores it elsewhere"
        raise InputError(f"cannot write {path}: {error.strerror}. {again}") from None


def _earlier(gpu: str, path: Path) -> tables.Table:
    try:
        return tables.read(path, gpu, tables.sources_digest())
    except tables.TableError as error:
        kept = path.replace(path.with_suffix(".old"))
        say(f"{error}. It is kept as {kept.name}, and a new table takes its place.")
        return {}


def _line(winner: Winner) -> list[str]:
    margin = "" if winner.runner_up is None else f"{winner.runner_up - 1:+.1%}"
    return [winner.kind, winner.problem, winner.config, f"{winner.median_us:.1f}", margin]
