"""Match `resume=RUN` to the runs that it continues, and refuse to mix different work in one of them."""

import os
import reprlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gemmexp.config.compose import Composer
from gemmexp.config.job import Job, Settings, key_of
from gemmexp.planning.plan import checked
from gemmexp.results.layout import LAST, MANIFEST
from gemmexp.runner.progress import say
from gemmexp.runner.runs import CONTROLS, Manifest, Run, check_output, describe, new_runs
from gemmexp.spec.canonical import canonical, is_shipped, provider_options
from gemmexp.spec.errors import InputError, choose
from gemmexp.spec.recipe import RecipeConfig


def runs_of(jobs: Sequence[Job], sweep: bool) -> list[Run]:
    """New or resumed, and not yet recorded. Their folders stay where they are if the working folder changes."""
    jobs = [job.with_settings(output_dir=str(job.settings.output_path)) for job in jobs]
    resuming = any(job.settings.resume for job in jobs)
    runs = resumed_runs(jobs) if resuming else new_runs(jobs, sweep)
    for output in dict.fromkeys(run.job.settings.output_path for run in runs):
        check_output(output)
    return runs


def run_named(job: Job, run_id: str, sweep_id: str | None) -> Run:
    """A launched job resumes the run that was recorded for it, so one that is requeued goes on where it stopped.

    A sweeper's own choice has no record yet, and one that takes a value from where it runs has an outdated one.
    """
    (run,) = runs_of([job.with_settings(resume=None)], sweep=False)
    run = Run(run.job, run.manifest.model_copy(update={"run_id": run_id, "sweep_id": sweep_id}))
    recorded = _find(run_id, job.settings.output_path)[0] if (run.folder / MANIFEST).exists() else None
    if job.settings.resume or (recorded and recorded.overrides == job.overrides):
        (run,) = resumed_runs([run.job.with_settings(resume=run_id)])
    return run


def resumed_runs(jobs: Sequence[Job]) -> list[Run]:
    """With nothing typed but controls, the runs' own commands are repeated. Otherwise `jobs` must be those runs'."""
    first = jobs[0]
    if any(
        (job.settings.resume, job.settings.output_path) != (first.settings.resume, first.settings.output_path)
        for job in jobs
    ):
        raise InputError("resume takes one run or sweep, in one output_dir")
    manifests = _find(str(first.settings.resume), first.settings.output_path)
    if first.typed <= CONTROLS:
        if len(jobs) > 1:
            raise InputError("in a resumed run, device, timeout_s and compile_ahead cannot be swept")
        jobs = checked(_repeated(manifest, first) for manifest in manifests)
    now = datetime.now(UTC)
    runs: list[Run] = []
    for job in jobs:
        if not manifests:
            raise InputError(f"resume={job.settings.resume} has {len(runs)} job(s), but this command has {len(jobs)}")
        manifest = _matching(manifests, job)
        manifests.remove(manifest)
        if joined := _joined_since(manifest, job):
            say(f"{manifest.run_id} began without {', '.join(joined)}, and goes on with its own providers")
            job = _without(joined, job)
        recipe = job.settings.recipe.model_copy(update={"name": manifest.work["recipe"]["name"]})
        runs.append(Run(job.with_settings(recipe=recipe), manifest.model_copy(update={"started": now})))
    return runs


def on_devices(run: Run, models: Sequence[str]) -> Run:
    """Another GPU of the same model will do. A run that was submitted but never started takes any."""
    if not run.manifest.devices:
        return Run(run.job, run.manifest.model_copy(update={"devices": tuple(dict.fromkeys(models))}))
    for model in models:
        if model not in run.manifest.devices:
            raise InputError(
                f"cannot resume {run.manifest.run_id}: it ran on {' and '.join(run.manifest.devices)}, "
                f"and this is {model}; leave resume out to start a new run"
            )
    return run


def _find(name: str, output: Path) -> list[Manifest]:
    manifests = []
    named = output / "runs" / Path(name).name / MANIFEST
    for path in [named] if os.path.isfile(named) else sorted(output.glob(f"runs/*/{MANIFEST}")):  # noqa: PTH113
        try:
            manifests.append(Manifest.model_validate_json(path.read_bytes()))
        except (OSError, ValueError):
            if path.parent.name == name:
                raise InputError(f"cannot resume {name}: {path} is damaged or unreadable") from None
    if not manifests:
        raise InputError(f"resume={name}: there are no runs in {output}; is output_dir right?")
    if name.casefold() in LAST:
        latest = max(manifests, key=lambda manifest: manifest.started)
        name = latest.sweep_id or latest.run_id
    ids = dict.fromkeys(found for each in reversed(manifests) for found in (each.sweep_id, each.run_id) if found)
    name = choose("run", name, ids)
    return [manifest for manifest in manifests if name in (manifest.run_id, manifest.sweep_id)]


def _repeated(manifest: Manifest, typed: Job) -> Job:
    """The run's own job, under the controls typed now and in the folder where it was found."""
    kept = [line for line in manifest.overrides if key_of(line) not in typed.typed | {"output_dir"}]
    composer = Composer(typed.config_dir or manifest.config_dir, typed.config_name or manifest.config_name)
    (job,) = composer.jobs([*kept, *typed.overrides])
    return job.with_settings(output_dir=typed.settings.output_dir)


def _joined_since(manifest: Manifest, job: Job) -> list[str]:
    """Shipped providers that the run lacks and nobody has typed, as when a release has added them to an experiment."""
    began, typed = manifest.work["provider"], {".".join(key.split(".")[:2]) for key in job.typed}
    others = (name for name, entry in job.settings.provider.items() if name not in began and is_shipped(entry.target))
    return [name for name in others if not typed & {"provider", f"provider.{name}"}]


def _without(providers: Sequence[str], job: Job) -> Job:
    overrides = [*job.overrides, *(f"~provider.{name}" for name in providers)]
    (narrower,) = Composer(job.config_dir, job.config_name).jobs(overrides)
    return narrower.with_settings(**{key: getattr(job.settings, key) for key in CONTROLS})


def _matching(manifests: Sequence[Manifest], job: Job) -> Manifest:
    """The run that `job` continues. Of several that differ only in the gate's limits, the one with the same limits."""
    work, chosen = describe(job), {key.partition(".")[0] for key in (*job.typed, *job.set_by)}

    def differences(manifest: Manifest) -> list[str]:
        # A key that did not exist yet, and that nobody has set, has its default from conf/config.yaml.
        stored = {key: value for key, value in work.items() if key not in chosen} | manifest.work
        joined = _joined_since(manifest, job)
        providers = {name: entry for name, entry in work["provider"].items() if name not in joined}
        return list(_differences(_comparable(stored), _comparable(work | {"provider": providers})))

    nearest = min(manifests, key=lambda each: (len(differences(each)), each.work.get("recipe") != work["recipe"]))
    if found := differences(nearest):
        raise InputError(
            f"cannot resume {nearest.run_id} with a different config: {found[0]}; "
            "restore that, or leave resume out to start a new run"
        )
    return nearest


def _comparable(work: dict[str, Any]) -> dict[str, Any]:
    """With every default, and without the gate's limits or the hash in an edited recipe's name."""
    work = canonical(Settings, work, complete=True)
    recipe = {name: value for name, value in work["recipe"].items() if not RecipeConfig.is_limit(name)}
    providers = {
        name: entry | {"options": provider_options(entry["target"], entry["options"])}
        for name, entry in work["provider"].items()
    }
    return work | {"recipe": recipe | {"name": recipe["name"].partition("+")[0]}, "provider": providers}


def _differences(before: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict) and (not key or before.keys() == now.keys()):
        for name in before | now:
            yield from _differences(before.get(name), now.get(name), f"{key}.{name}" if key else name)
    elif before != now:
        shown = [reprlib.repr(list(value) if isinstance(value, dict) else value) for value in (before, now)]
        yield f"{key} was {shown[0]} and is now {shown[1]}"
