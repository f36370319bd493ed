"""The M from which a recipe beats the 16-bit baseline, once quantizing the activations is counted."""

import polars as pl
from polars import col

from gemmexp.planning.ops import OPS
from gemmexp.results.cases import FAILED
from gemmexp.results.frames import KIND, among
from gemmexp.results.ranking import SETTING
from gemmexp.results.statistics import NOISE_FLOOR

FROM_16_BITS = among("variant", *(name for op in OPS.values() for name, each in op.variants.items() if each.layer))
_CURVE = (
    *(*SETTING, "model", "variant", "layer", "n", "k", "groups", "tp", "ep", "routing"),
    *("microbatches", "bias", "out_dtype", "grad_dtype", "seed", "recipe", "formats"),
)


def crossovers(best: pl.DataFrame, totals: pl.DataFrame) -> pl.DataFrame:
    """A line for each whole model, whose `layer` is null, then for each layer. M counts tokens where they are known.

    The recipe is clearly faster at every M measured from `from_m` to `to_m`, and at none above. Both are null if it
    never is. An M that has no interval, since it failed or had too few rounds, counts against it. One that lacks a
    baseline, or a layer that was not tried, takes no part. With no interval at any M there is no line.
    """
    m, measured = col("tokens"), col("speedup") > 0
    layers = best.with_columns(layer=KIND).select(
        *_CURVE, "recipe_options", "speedup_low", "emulated", pl.coalesce(m, "m")
    )
    layers = layers.filter(best.select(~col("keeps_16_bits") & (FAILED | measured)).to_series())
    models = totals.filter(col("failed") | measured).select(name for name in layers.columns if name in totals.columns)
    points = pl.concat([models, layers], how="diagonal").filter(FROM_16_BITS)
    points = points.with_columns(faster=(col("speedup_low") > 1 + NOISE_FLOOR).fill_null(False))
    to_m = m.filter("faster").max()
    last_loss = m.filter(~col("faster") & (m < to_m)).max()
    curves = points.group_by(_CURVE, maintain_order=True).agg(
        col("recipe_options").first(),
        from_m=m.filter(col("faster") & (m > last_loss.fill_null(0))).min(),
        to_m=to_m,
        least_m=m.min(),
        most_m=m.max(),
        emulated=col("emulated").any(),
        sure=(col("speedup_low") > 0).any(),
    )
    return curves.filter("sure").drop("sure")
