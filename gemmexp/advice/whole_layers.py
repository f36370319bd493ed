"""Times of whole MoE layers, from op=moe, in place of the sums of their grouped GEMMs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmexp.advice.study import Layer, Option, Study
from gemmexp.planning.ops import OPS
from gemmexp.results.catalogs import without_hash
from gemmexp.results.schema import Row
from gemmexp.spec.values import CHECKPOINT

WHOLE_OP = next(name for name, op in OPS.items() if op.whole_layers)


def whole_setting(setting: Row) -> Row:
    """What rows of op=moe must have to serve in this setting. They cannot have a checkpoint's data or routing."""
    variant = setting["variant"]
    routed = (each.routed_as[1] for op in OPS.values() if (each := op.variants.get(variant)) and each.routed_as)
    same = {name: setting[name] for name in setting if name not in ("data", "seed")}
    realistic = "random" if setting["routing"] == CHECKPOINT else setting["routing"]
    return same | {
        "model": without_hash(setting["model"]),
        "op": WHOLE_OP,
        "variant": next(routed, variant),
        "routing": realistic,
    }


def with_whole_layers(study: Study, wholes: Sequence[Layer]) -> Study:
    """Each projection gets its weight's share of the time, and keeps its errors.

    It is all or nothing, since a recipe that was counted by its GEMMs alone would have an unfair lead.
    """
    by_sizes = {(whole.k, whole.n, whole.experts): whole for whole in wholes}
    timed: dict[Layer, Layer] = {}
    for unit in study.units:
        if not (unit[0].experts and (len(unit) == 2 or (len(unit) == 1 and study.absent))):
            continue
        down = max(unit, key=lambda layer: "down" in layer.kind)
        whole = by_sizes.get((down.n, down.k, down.experts))
        wanted = ((tokens, name) for layer in unit for tokens in layer.options for name in layer.options[tokens])
        if len(unit) < 2 or not whole or any(name not in whole.options.get(tokens, {}) for tokens, name in wanted):
            return replace(study, remarks=study.remarks | {"gemms_only"})
        for layer in unit:
            share = layer.n * layer.k / sum(each.n * each.k for each in unit)
            options = {
                tokens: _shared(own, whole.options[tokens], share) for tokens, own in layer.options.items() if own
            }
            timed[layer] = replace(layer, options=options)
    if not timed:
        return study
    return replace(study, layers=[timed.get(layer, layer) for layer in study.layers], remarks=study.remarks | {"whole"})


def _shared(own: Mapping[str, Option], whole: Mapping[str, Option], share: float) -> dict[str, Option]:
    options = dict(own)
    for name, option in own.items():
        if option.time_us and (time_us := whole[name].time_us):
            options[name] = replace(
                option, provider=whole[name].provider, time_us=share * time_us, emulated=whole[name].emulated
            )
        elif option.time_us:
            options[name] = whole[name]
    return options
