"""Results as Polars frames, with what `extra` says of a row as columns. Text is categorical, to save memory."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import polars as pl
from polars import col

from gemmexp.planning.sizes import Sizes
from gemmexp.results.work_ids import WORK, has_other_limits, stored_work_id, without_limits
from gemmexp.spec.values import CHECKPOINT

ROW = col("row")
KIND = pl.when("by_block").then(pl.coalesce("layer_kind", "layer")).otherwise("layer")
"""A layer's name without its block's number. On a checkpoint's data each block has rows of its own."""

_RELEASED_SHRINKING = re.compile(r"^no GPU in use, so sizes were shrunk: (.*)", re.MULTILINE)


def first_of(*keys: str) -> pl.Expr:
    """The first `row` that agrees in `keys`, which serves as the group's id."""
    return ROW.first().over(keys)


def lowest(score: pl.Expr, *keys: str) -> pl.Expr:
    """Of the rows that agree in `keys`, the first with the lowest score. Null if none has a score."""
    return ROW.filter(score == score.min()).first().over(keys)


def among(name: str, *wanted: str) -> pl.Expr:
    return pl.any_horizontal(col(name).eq_missing(each) for each in wanted)


def distinct(frame: pl.DataFrame, *names: str) -> pl.DataFrame:
    return frame.select(names).unique(maintain_order=True)


def looked_up(frame: pl.DataFrame, values: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """`frame` with the other columns of `values`, which has at most one line for each of its `keys`."""
    found = frame.select(keys).join(values, keys, "left", nulls_equal=True, maintain_order="left")
    return frame.with_columns(found.drop(keys))


def mapped(frame: pl.DataFrame, keys: Sequence[str], function: Callable[..., Any]) -> pl.Series:
    """The text that `function` gives for each row's `keys`. It is called once for each combination."""
    values = distinct(frame, *keys)
    texts = pl.Series([function(*row) for row in values.iter_rows()], dtype=pl.String).cast(pl.Categorical)
    return looked_up(frame.select(keys), values.with_columns(text=texts), *keys)["text"]


def in_extra(key: str) -> pl.Expr:
    """The value as text, or null. Only the rows that may have it are parsed."""
    extra = col("extra").cast(pl.String)
    return pl.when(extra.str.contains(f'"{key}"', literal=True)).then(extra).str.json_path_match(f"$.{key}")


def annotated(frame: pl.DataFrame) -> pl.DataFrame:
    """Adds the marks in `extra`, and names the same work and the same data alike in all rows."""
    marks = distinct(frame, "extra").with_columns(
        **{key: in_extra(key).eq_missing("true") for key in ("profiled", "keeps_16_bits")},
        **{key: in_extra(key).cast(pl.Categorical) for key in ("tag", "job_recipe", "layer_kind", "shrunk", "python")},
    )
    frame = looked_up(frame, marks, "extra")
    # A file of real data is named PATH#HASH, and is the same data wherever it was kept.
    files = sorted((name for name in frame["data"].unique().drop_nulls() if "#" in name), reverse=True)
    by_hash = {name.rpartition("#")[2]: name for name in files}
    return frame.with_columns(
        col("is_baseline", "emulated").fill_null(False),
        shrinking=mapped(frame, ["shrunk", "warnings"], _shrinking),
        data=mapped(frame, ["data"], lambda name: by_hash[name.rpartition("#")[2]] if name in files else name),
        by_block=mapped(frame, ["data"], lambda name: name if is_checkpoints(name) else None).is_not_null(),
        formats=mapped(frame, ["recipe_options"], without_limits),
        work_id=_work_ids(frame),
    ).drop("shrunk")


def is_checkpoints(data: str | None) -> bool:
    return (data or "").startswith(f"{CHECKPOINT}#")


def _shrinking(mark: str | None, warnings: str | None) -> str | None:
    """The sizes that were shrunk, as JSON such as {"n": [4096, 512]}. The first release had only a warning."""
    sizes = json.loads(mark) if mark and mark.startswith("{") else {}
    if not sizes and (found := _RELEASED_SHRINKING.search(warnings or "")):
        sizes = {name: [int(asked), int(ran)] for name, asked, ran in re.findall(r"(\w+) (\d+) -> (\d+)", found[1])}
    in_order = {each.name: pair for each in fields(Sizes) if isinstance(pair := sizes.get(each.name), list)}
    return json.dumps(in_order) if in_order else None


def _work_ids(frame: pl.DataFrame) -> pl.Series:
    limited = [text for text in frame["recipe_options"].unique() if has_other_limits(text)]
    if not limited:
        return frame["case_id"]
    cases = frame.filter(among("recipe_options", *limited)).unique("case_id").select("case_id", "extra", *WORK)
    ids = {row["case_id"]: stored_work_id(row) for row in cases.iter_rows(named=True)}
    return frame["case_id"].cast(pl.String).replace(ids).cast(pl.Categorical)
