"""The shell command that measures one row again."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemmexp.config.job import Job, key_of
from gemmexp.config.overrides import literal, quote, spelled
from gemmexp.planning.ops import ON_TOKENS, OPS
from gemmexp.planning.plan import Label, PlannedCase
from gemmexp.planning.routing import ROUTINGS
from gemmexp.spec.case import Case
from gemmexp.spec.messages import BASELINE

NARROWED = (
    *("op", "variant", "shapes", "layers", "m", "tp", "ep", "groups", "routing", "splits", "microbatches"),
    *("provider", "cpu_only", "resume"),
)


def rerun_command(
    job: Job, planned: PlannedCase, label: Label, provider: str, options: Mapping[str, Any] | None = None
) -> str:
    """The job's own command, narrowed to one case, one provider and its swept `options`.

    Its sizes are typed, so they stay as they ran.
    """
    case, shard = planned.case, label.shard
    whole = (case.n, case.k, case.groups or shard.groups) == (shard.n, shard.k, shard.groups)
    # A checkpoint's tensors and formats are known only by its layers' names.
    whole |= bool(job.settings.text) or job.settings.recipe.is_checkpoints
    overrides = _in_the_model(case, label) if shard.model and whole else _by_hand(case, label)
    narrowed = {*NARROWED, *map(key_of, overrides)}
    arguments = ["python", "-m", "gemmexp", *job.flags]
    arguments += [override for override in job.overrides if key_of(override).split(".")[0] not in narrowed]
    return shlex.join([*arguments, *overrides, *_provider_overrides(job, provider, options or {})])


def _in_the_model(case: Case, label: Label) -> list[str]:
    shard = label.shard
    overrides = [f"layers=[{literal(shard.layer)}]", f"tp={shard.tp}"]
    overrides.append(f"ep={shard.ep}" if shard.ep else f"groups={case.groups}")
    if label.tokens and case.splits and not OPS[case.op].whole_layers:
        variant = ON_TOKENS[case.variant]
        return ["op=gemm", f"variant={variant}", *overrides, f"m={label.tokens}", *_routing(label)]
    rows = [f"m={case.m // case.groups}", *_rows(case, label)[1:]] if shard.batched else _rows(case, label)
    return [f"op={case.op}", f"variant={case.variant}", *overrides, *rows]


def _by_hand(case: Case, label: Label) -> list[str]:
    shard = label.shard
    shape = literal(f"{shard.layer}:{case.n}:{case.k}")
    overrides = [f"op={case.op}", f"variant={case.variant}", f"shapes=[{shape}]", f"tp={shard.tp}"]
    overrides.append(f"groups={case.groups}" if case.splits else f"ep={shard.ep}")
    if shard.keeps_16_bits:
        overrides.append(f"recipe={case.recipe.name}")
    overrides += [f"top_k={case.top_k}", f"activation={case.activation}"] if case.top_k else []
    if case.top_k and sum(case.splits) != case.m * case.top_k:
        # Without ep, all the choices would be local.
        label = replace(label, routing=None)
    return [*overrides, *_rows(case, label)]


def _rows(case: Case, label: Label) -> list[str]:
    overrides = [f"m={case.m}"] if case.m else []
    if case.splits:
        # Recorded loads would be fitted to shrunk experts in another way.
        by_name = label.routing in ROUTINGS or (label.routing and case.groups == label.shard.groups)
        overrides += _routing(label) if by_name else [f"splits=[{','.join(map(str, case.splits))}]"]
    if "microbatches" in OPS[case.op][case.variant].uses:
        overrides.append(f"microbatches={case.microbatches or 'null'}")
    return overrides


def _routing(label: Label) -> list[str]:
    return [f"routing={literal(str(label.routing))}"]


def _provider_overrides(job: Job, provider: str, swept: Mapping[str, Any]) -> list[str]:
    if provider == BASELINE:
        return ["provider=[]"]
    providers = job.settings.provider
    file = providers[provider].file
    options = [line for line in job.overrides if key_of(line).split(".")[:2] == ["provider", provider]]
    options = [line for line in options if not swept.keys() & key_of(line).split(".")[2:3]]
    options += [f"++provider.{provider}.{option}={spelled(value)}" for option, value in swept.items()]
    siblings = [f"~provider.{name}" for name, entry in providers.items() if entry.file == file and name != provider]
    return [f"provider=[{quote(file) if file else ''}]", *options, *siblings]
