"""The shell command that measures one row again."""

import shlex

from gemmexp.config.job import Job, key_of
from gemmexp.config.overrides import quote
from gemmexp.measure.messages import BASELINE
from gemmexp.planning.plan import Label, PlannedCase

_NARROWED = (
    *("variant", "shapes", "layers", "m", "tp", "ep", "groups", "routing", "splits", "microbatches"),
    *("provider", "cpu_only", "resume"),
)


def rerun_command(job: Job, planned: PlannedCase, label: Label, provider: str) -> str:
    """The job's own command, narrowed to one case and provider. Its sizes are typed, so they stay as they ran."""
    arguments = ["python", "-m", "gemmexp"]
    if job.config_dir:
        arguments += ["--config-dir", str(job.config_dir)]
    arguments += [override for override in job.overrides if key_of(override).split(".")[0] not in _NARROWED]
    return shlex.join([*arguments, *_case_overrides(job, planned, label), *_provider_overrides(job, provider)])


def _case_overrides(job: Job, planned: PlannedCase, label: Label) -> list[str]:
    case, shard = planned.case, label.shard
    layer = shard.layer.replace("${", r"\${")
    overrides = [f"variant={case.variant}", f"tp={shard.tp}"]
    if shard.model and (case.n, case.k) == (shard.n, shard.k):
        overrides.append(f"layers=[{quote(layer)}]")
    else:
        overrides.append(f"shapes=[{quote(f'{layer}:{case.n}:{case.k}')}]")
    if label.routing is None:
        overrides.append(f"splits=[{','.join(map(str, case.splits))}]")
    else:
        experts = f"ep={shard.ep}" if shard.ep and case.groups == shard.groups else f"groups={case.groups}"
        overrides += [f"m={case.m}", experts, f"routing={label.routing}"]
    if case.microbatches:
        overrides.append(f"microbatches={case.microbatches}")
    return overrides


def _provider_overrides(job: Job, provider: str) -> list[str]:
    if provider == BASELINE:
        return ["provider=[]"]
    providers = job.settings.provider
    file = providers[provider].file
    options = [line for line in job.overrides if key_of(line).split(".")[:2] == ["provider", provider]]
    siblings = [f"~provider.{name}" for name, entry in providers.items() if entry.file == file and name != provider]
    return [f"provider=[{quote(file) if file else ''}]", *options, *siblings]
