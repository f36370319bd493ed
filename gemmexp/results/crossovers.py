"""The M from which a recipe beats the 16-bit baseline, once quantizing the activations is counted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gemmexp.results.cases import failed
from gemmexp.results.columns import among, at, count, firsts, flags, group_ids, largest, least, numbers, pick, tabulate
from gemmexp.results.ranking import SETTING
from gemmexp.results.statistics import NOISE_FLOOR

_FROM_16_BITS = ("layer", "layer_fwd", "layer_step")
_CURVE = (
    *(*SETTING, "model", "variant", "layer", "n", "k", "groups", "tp", "ep", "routing"),
    *("microbatches", "bias", "out_dtype", "grad_dtype", "seed", "recipe", "recipe_options"),
)


def crossovers(best: pa.Table, totals: pa.Table) -> pa.Table:
    """A line for each whole model, whose `layer` is null, then for each layer. M counts tokens where they are known.

    The recipe is clearly faster at every M measured from `from_m` to `to_m`, and at none above. Both are null if it
    never is. An M that has no interval, since it failed or had too few rounds, counts against it. One that lacks a
    baseline, or a layer that was not tried, takes no part. With no interval at any M there is no line.
    """
    figures = ("tokens", "speedup_low", "emulated")
    layers = best.filter(~flags(best, "keeps_16_bits") & (failed(best) | (numbers(best, "speedup") > 0)))
    totals = totals.filter(flags(totals, "failed") | (numbers(totals, "speedup") > 0))
    layers = layers.select((*_CURVE, *figures[1:])).append_column("tokens", pc.coalesce(layers["tokens"], layers["m"]))
    models = {
        field.name: totals[field.name].cast(field.type)
        if field.name in totals.column_names
        else pa.nulls(len(totals), field.type)
        for field in layers.schema
    }
    points = pa.concat_tables([pa.table(models), layers])
    points = points.filter(among(points, "variant", *_FROM_16_BITS))
    ids, sizes, lows = group_ids(points, _CURVE), numbers(points, "tokens"), numbers(points, "speedup_low")
    faster = lows > 1 + NOISE_FLOOR
    to_m = largest(ids, np.where(faster, sizes, np.nan))
    last_loss = largest(ids, np.where(~faster & (sizes < to_m[ids]), sizes, np.nan))
    from_m = at(sizes, least(ids, np.where(faster & ~(sizes <= last_loss[ids]), sizes, np.nan)))
    ends = {"from_m": from_m, "to_m": to_m, "least_m": at(sizes, least(ids, sizes)), "most_m": largest(ids, sizes)}
    curves = tabulate(
        pick(points, _CURVE, firsts(ids))
        | {name: pa.array(values, from_pandas=True).cast(pa.int64()) for name, values in ends.items()}
        | {"emulated": count(ids, flags(points, "emulated")) > 0}
    )
    return curves.filter(count(ids, lows > 0) > 0)
