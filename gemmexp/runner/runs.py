"""A run: one job's place in the output folder, and the record that lets it be resumed."""

import os
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from gemmexp.config.job import Job
from gemmexp.planning.sizes import typed_sizes
from gemmexp.results.layout import MANIFEST, UNFINISHED
from gemmexp.runner.journal import Journal
from gemmexp.spec.errors import InputError
from gemmexp_kernels.drafts import replacing

CONTROLS = frozenset({"device", "timeout_s", "compile_ahead", "output_dir", "resume"})
"""The keys that say how to run and not what to measure. A resume may change them."""

JOURNAL = "journal.jsonl"


class Manifest(BaseModel):
    """`started` is the latest start or resume. `devices` are model names, and `work` is what `describe` gave."""

    model_config = ConfigDict(frozen=True)

    run_id: str
    sweep_id: str | None
    started: datetime
    overrides: tuple[str, ...]
    config_dir: Path | None
    config_name: str | None = None
    working_dir: Path
    devices: tuple[str, ...]
    work: dict[str, Any]


@dataclass(frozen=True)
class Run:
    job: Job
    manifest: Manifest

    @property
    def folder(self) -> Path:
        return self.job.settings.output_path / "runs" / self.manifest.run_id

    @property
    def results_file(self) -> Path:
        return self.job.settings.output_path / "results" / f"{self.manifest.run_id}.parquet"

    def record(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.results_file.parent.mkdir(exist_ok=True)
        (self.folder / UNFINISHED).touch()
        texts = {"config.yaml": self.job.composed_yaml, MANIFEST: self.manifest.model_dump_json(indent=2)}
        for name, text in texts.items():
            with replacing(self.folder / name) as draft:
                draft.write_text(text, encoding="utf-8")


def new_runs(jobs: Sequence[Job], sweep: bool) -> list[Run]:
    """Ids sort by time, and a sweep's by job."""
    now = datetime.now(UTC)
    stamp = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    digits = len(str(len(jobs) - 1))
    return [
        Run(
            job,
            Manifest(
                run_id=f"r{stamp}-{index:0{digits}}" if sweep else f"r{stamp}",
                sweep_id=f"s{stamp}" if sweep else None,
                started=now,
                overrides=job.overrides,
                config_dir=job.config_dir,
                config_name=job.config_name,
                working_dir=Path.cwd(),
                devices=(),
                work=describe(job),
            ),
        )
        for index, job in enumerate(jobs)
    ]


def record_runs(runs: Sequence[Run]) -> None:
    """All at the start, so that a sweep can be resumed with the jobs that it never reached."""
    try:
        for run in runs:
            if run.folder.exists():
                Journal(run.folder / JOURNAL).close()  # refuses a run that is still going
        for run in runs:
            run.record()
    except OSError as error:
        raise InputError(f"output_dir: cannot write {error.filename or run.folder}: {error.strerror}") from None


def describe(job: Job) -> dict[str, Any]:
    """All that decides a job's rows, apart from the machine."""
    work = job.settings.model_dump(mode="json", exclude=set(CONTROLS))
    return work | {"experiment": job.experiment, "sizes on the command line": sorted(typed_sizes(job.typed))}


def check_output(output: Path) -> None:
    """Refuse a folder that results could not be kept in, and leave it as it was."""
    for folder in (output / "results", output / "runs"):
        try:
            nearest = next(path for path in (folder, *folder.parents) if path.is_symlink() or path.exists())
            if not nearest.is_dir():
                raise InputError(f"output_dir: {nearest} is not a folder")
            with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
                probe.write(b"\0")
                os.fsync(probe.fileno())
        except OSError as error:
            raise InputError(f"output_dir: cannot write in {folder}: {error.strerror}") from None
