"""Writes the tables of docs/performance.md and the README from the rows in benchmarks/figures.parquet. Needs no GPU.

python benchmarks/performance.py                    # after editing this script
python benchmarks/performance.py figures/results    # keep these rows in place of the old ones first

In a page, the table named N follows the line `<!-- N -->`.
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from polars import col

import gemmexp

ROOT = Path(__file__).resolve().parents[1]
ROWS = ROOT / "benchmarks/figures.parquet"
PAGES = ROOT / "docs/performance.md", ROOT / "README.md"

_LINE = ("work", "recipe", "variant")
_HEADLINES = {
    ("`moe_serving`", "fp8_block", "`layer_fwd`"): "four models' whole MoE layers, block FP8",
    ("`moe_serving`", "bf16", "`layer_fwd`"): "the same in bf16",
    ("`deepseek_dense`", "fp8_block", "`matmul`"): "DeepSeek's dense GEMMs, block FP8",
    ("`deepseek_moe`", "fp8_block", "`layer_step`"): "a training step of DeepSeek-V3's experts, block FP8",
    ("`weight_only`", "w4a16", "`matmul`, m ≤ 256"): "Llama-3-70B, int4 weights in groups of 128, up to 256 tokens",
    ("`weight_only`", "w4a16", "`matmul`, m ≥ 1024"): "the same from 1024 tokens",
    ("`weight_only`", "w4afp8", "`matmul`, m ≤ 256"): "the same weights with FP8 activations, up to 256 tokens",
    ("`weight_only`", "w4afp8", "`matmul`, m ≥ 1024"): "the same from 1024 tokens",
}
_PATHS = re.compile(r" (?:'output_dir=|'model\.path=|--config-dir )\S+")


def publishable(runs: Sequence[str]) -> pa.Table:
    """Without what names a machine or a folder, and without the kernels of `earlier.py`, which are no peer."""
    table = gemmexp.load(*runs)
    rows = [row for row in table.to_pylist() if row["provider"] != "earlier"]
    for row in rows:
        extra = {key: value for key, value in json.loads(row["extra"] or "{}").items() if key != "git_commit"}
        row |= {"host": None, "device_uuid": None, "command": _PATHS.sub("", row["command"])}
        row["extra"] = json.dumps(extra, separators=(",", ":"))
    return pa.Table.from_pylist(rows, table.schema)


def timed(table: pa.Table) -> pl.DataFrame:
    """The rows that count, with the line of a table that each belongs to. Those of `model=hf` are for `advise`."""
    rows = pl.DataFrame(table).filter(~col("command").str.contains("model=hf"), status="ok")
    rows = rows.unique(["run_id", "case_id", "provider"], maintain_order=True)  # Layers of one shape share a timing.
    name = pl.coalesce("experiment", "model=" + col("model"))
    sparse = (col("op") == "block_sparse") & (col("variant") != "route")
    tokens = pl.when(col("m") <= 256).then(pl.lit("m ≤ 256")).otherwise(pl.lit("m ≥ 1024"))
    variant = pl.coalesce(
        pl.when(sparse).then(pl.format("six GEMMs, `{}`", "routing")),
        pl.when(experiment="weight_only").then(pl.format("`{}`, {}", "variant", tokens)),
        pl.when(experiment="moe_training").then(pl.format("`{}` of {}", "variant", "microbatches")),
        pl.format("`{}`", "variant"),
    )
    sizes = pl.concat_str("m", "n", "k", separator="x", ignore_nulls=True)
    return rows.with_columns(work=pl.format("`{}`", name), variant=variant, sizes=sizes)


def against(rows: pl.DataFrame, others: pl.Expr) -> pl.DataFrame:
    """For each line, the fastest of `others` over our time: the geometric mean of its cases, and the worst."""
    case = ["run_id", "case_id"]
    rivals = rows.filter(others).group_by(case).agg(rival_us=col("median_us").min(), rivals="provider")
    cases = rows.filter(provider="gemmexp").join(rivals, on=case).with_columns(ratio=col("rival_us") / col("median_us"))
    lines = cases.sort("ratio").group_by(_LINE)
    return lines.agg(
        rivals=col("rivals").explode().unique().sort().str.join(", "),
        cases=pl.len(),
        mean=col("ratio").log().mean().exp(),
        worst=col("ratio").first(),
        at=col("sizes").first(),
    ).sort(_LINE)


def tables(table: pa.Table) -> dict[str, str]:
    rows = timed(table)
    peers, baseline = (
        against(rows, ~col("is_baseline") & (col("provider") != "gemmexp")),
        against(rows, col("is_baseline")),
    )
    by_line = peers.rows_by_key(_LINE, named=True, unique=True)
    if missing := [" ".join(line) for line in _HEADLINES if line not in by_line]:
        raise SystemExit(f"nothing was changed, as no peer was timed beside gemmexp in: {'; '.join(missing)}")
    layer = rows.filter(op="moe", layer="qwen3_30b_a3b").sort("variant", "recipe", "m", "provider")
    layer = layer.pivot("provider", index=["variant", "recipe", "m"], values="median_us")
    providers = ["gemmexp", *sorted(set(layer.columns[3:]) - {"gemmexp", "baseline"}), "baseline"]
    return {
        "headlines": _markdown(
            ["Work", "Peers", "Mean", "Worst case"],
            (
                [text, *(by_line[line][name] for name in ("rivals", "mean", "worst"))]
                for line, text in _HEADLINES.items()
            ),
        ),
        "peers": _markdown(["Experiment", "Recipe", "Variant", "Peers", "Cases", "Mean", "Worst", "At"], peers.rows()),
        "baseline": _markdown(
            ["Experiment", "Recipe", "Variant", "Cases", "Mean", "Worst", "At"], baseline.drop("rivals").rows()
        ),
        "layer": _markdown(
            ["Variant", "Recipe", "Tokens", *providers],
            layer.select("variant", "recipe", "m", col(providers).round().cast(pl.Int64)).rows(),
        ),
    }


def _markdown(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    lines = list(lines)
    numeric = (not any(isinstance(cell, str) for cell in column) for column in zip(*lines, strict=True))
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else str(cell or "") for cell in line] for line in lines)
    rule = ["--:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, rule, *cells))


def rewritten(page: str, tables: dict[str, str]) -> str:
    return re.sub(r"(<!-- (\w+) -->\n)(?:\|.*\n)*", lambda found: found[1] + tables[found[2]], page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", help="Parquet files, or folders of them")
    runs = parser.parse_args().runs
    made = tables(table := publishable(runs) if runs else gemmexp.load(ROWS))
    if runs:
        pq.write_table(table, ROWS, compression="zstd", compression_level=19)
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8"), made), "utf-8")


if __name__ == "__main__":
    main()
