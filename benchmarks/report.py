"""Time and peak memory of `gemmexp report` on many rows, for each format.

    python benchmarks/report.py [--rows 1000000] [--samples 40] [--rows-per-file 200] [--against CHECKOUT]

The rows are made up: sweeps of six recipes over many models, with three providers and a baseline. Every case differs.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gemmexp.config.compose import Composer
from gemmexp.models.catalog import Catalog, Layer
from gemmexp.results.catalogs import catalog_mark
from gemmexp.results.schema import SCHEMA
from gemmexp.spec.canonical import canonical_json, options_text

RECIPES = ("bf16", "fp8_tensor", "fp8_rowwise", "fp8_block", "s8s8", "s8s4")
PROVIDERS = np.array(["gemmexp", "torch", "deepgemm", "baseline"])
LAYERS = np.array(["qkv", "o", "gate_up", "down", "expert_up"])
CATALOG = Catalog(name="made_up", layers={name: Layer(n=2048, k=4096) for name in LAYERS.tolist()})
FORMATS = ("table", "markdown", "csv", "json", "html")


def job_rows(job: int, rows: int, rounds: int, settings: dict[str, str]) -> pa.Table:
    random, index = np.random.default_rng(job), np.arange(rows)
    provider, case = index % len(PROVIDERS), index // len(PROVIDERS)
    layer, tokens = case % len(LAYERS), 16 * (case // len(LAYERS) + 1)
    routed, n, k = LAYERS[layer] == "expert_up", 2048 * (layer + 1), np.full(rows, 4096)
    flops, ok = 2 * tokens * n * k, (provider != 2) | (case % 10 > 0)
    samples = (
        (5 + flops / 8e8)[:, None] * random.uniform(0.8, 1.2, (rows, 1)) * random.lognormal(0, 0.02, (rows, rounds))
    )
    p20, median, p80 = np.percentile(samples, [20, 50, 80], axis=1)
    speedup = median[np.minimum(index - provider + 3, rows - 1)] / median
    times = {"median_us": median, "p20_us": p20, "p80_us": p80, "tflops": flops / median / 1e6}
    times |= {"gb_per_s": n * k / median / 1e3, "speedup": speedup}
    times |= {"speedup_low": speedup * 0.98, "speedup_high": speedup * 1.02}
    times |= {name: random.uniform(0.001, 0.04, rows) for name in ("kernel_rel_l2", "format_rel_l2", "format_max_abs")}
    columns = settings | {name: pa.array(values, mask=~ok) for name, values in times.items()}
    columns |= {"schema_version": 1, "run_id": f"r{job:05}", "timestamp": job * rows + index, "device": "NVIDIA H100"}
    columns |= {"data": "normal", "seed": 0, "tp": 1, "ep": 1, "bias": False, "out_dtype": "bf16"}
    columns |= {"extra": canonical_json(catalog_mark(CATALOG))}
    columns |= {"model": f"model{job // len(RECIPES)}", "layer": LAYERS[layer], "layer_count": 32, "flops": flops}
    columns |= {"tokens": tokens, "m": tokens, "n": n, "k": k, "provider_options": "{}", "emulated": False}
    columns |= {"provider": PROVIDERS[provider], "is_baseline": provider == 3}
    columns |= {
        "case_id": [f"c{job:08x}{number:08x}" for number in case],
        "command": [f"python -m gemmexp model=model{job} variant=layer m={m} provider=[gemmexp]" for m in tokens],
        "op": np.where(routed, "grouped", "gemm"),
        "variant": np.where(routed, "layer_fwd", "layer"),
        "groups": pa.array(np.full(rows, 16), mask=~routed),
        "splits": pa.array(np.array([canonical_json([int(m) // 16] * 16) for m in tokens]), mask=~routed),
        "status": np.where(ok, "ok", "unsupported"),
        "reason": pa.array(np.array([f"m={m} is not a multiple of 128" for m in tokens]), mask=ok),
        "samples_us": pa.ListArray.from_arrays(np.cumsum([0, *ok]) * rounds, samples[ok].ravel(), mask=pa.array(~ok)),
    }
    values = ((columns.get(field.name), field.type) for field in SCHEMA)
    arrays = [
        pa.repeat(pa.scalar(value, kind), rows) if value is None or np.isscalar(value) else pa.array(value).cast(kind)
        for value, kind in values
    ]
    return pa.table(arrays, schema=SCHEMA)


def write_results(folder: Path, rows: int, rows_per_file: int, rounds: int) -> None:
    jobs = list(Composer(None).jobs([f"recipe={','.join(RECIPES)}"], True))
    for number, start in enumerate(range(0, rows, rows_per_file)):
        settings = jobs[number % len(jobs)].settings
        named = {"recipe": settings.recipe.name, "recipe_options": options_text(settings.recipe), "timing": "cold"}
        named["timing_options"] = canonical_json(settings.timing.model_dump(mode="json", exclude={"name"}))
        table = job_rows(number, min(rows_per_file, rows - start), rounds, named)
        pq.write_table(table, folder / f"r{number:05}.parquet", compression="zstd", row_group_size=4096)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=40, help="in each row")
    parser.add_argument("--rows-per-file", type=int, default=200)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also time this copy of the source, in turns")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A child's peak memory starts from its parent's, so the rows are made in another process.
        sizes = options.rows, options.rows_per_file, options.samples
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_results, (Path(scratch), *sizes))
        sources = {"this": dict(os.environ)}
        if other := options.against:
            sources["other"] = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (other, other / "kernels")))}
        print(f"{'format':10}{'source':7}{'seconds':>9}{'CPU s':>9}{'peak GB':>9}{'output MB':>11}")
        for kind, source in itertools.product(options.formats, sources):
            output, started = Path(scratch, "report"), time.perf_counter()
            command = [sys.executable, "-P", "-m", "gemmexp", "report", scratch, "--format", kind, f"--output={output}"]
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, sources[source]), 0)
            if status:
                sys.exit(f"--format {kind} failed")
            seconds, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
            peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
            output_mb = output.stat().st_size / 1e6
            print(f"{kind:10}{source:7}{seconds:9.1f}{cpu_s:9.1f}{peak_gb:9.2f}{output_mb:11.1f}", flush=True)
            output.unlink()


if __name__ == "__main__":
    main()
