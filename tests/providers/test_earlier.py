"""benchmarks/earlier.py runs another checkout's kernels beside ours."""

import runpy
import shutil
from pathlib import Path

import pytest

import gemmexp

ROOT = Path(__file__).parents[2]
SMALL = "shapes=[a:128:128]", "device=cpu", "baseline=false", "timing.max_samples=10"
OPS = {
    "gemm": "m: 16",
    "quantize": "variant: plain",
    "block_sparse": "m: 16, groups: 2, recipe: bf16",
    "grouped": "m: 16, groups: 2, variant: [dgrad, layer_step]",
    "moe": "m: 16, groups: 2, top_k: 2",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Both providers on a copy of this tree in `tmp_path / "old"`."""
    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path / "cache"))
    for package in ("gemmexp", "kernels/gemmexp_kernels"):
        shutil.copytree(ROOT / package, tmp_path / "old" / package)
    earlier = f"+provider.earlier={{_target_:earlier.Earlier,checkout:'{tmp_path}/old'}}"
    shutil.copy(ROOT / "benchmarks/earlier.py", tmp_path)
    common = "--config-dir", tmp_path, "provider=[gemmexp]", earlier, f"output_dir='{tmp_path}/out'"
    return lambda *overrides: gemmexp.run(*common, *SMALL, *overrides).to_pylist()


def test_every_op_passes_the_gate_and_no_such_row_is_published(run, tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, keys in OPS.items():
        (tmp_path / f"experiment/{name}.yaml").write_text(f"{{op: {name}, {keys}}}")
    rows = run("-m", f"+experiment={','.join(OPS)}")
    assert [(row["provider"], row["status"]) for row in rows] == [("gemmexp", "ok"), ("earlier", "ok")] * 6

    kept = runpy.run_path(str(ROOT / "benchmarks/performance.py"))["publishable"]([str(tmp_path / "out")]).to_pylist()
    assert [row["provider"] for row in kept] == ["gemmexp"] * 6
    assert not any("/" in row["command"] for row in kept)


def test_the_checkouts_own_kernels_run(run, tmp_path):
    with (tmp_path / "old/kernels/gemmexp_kernels/matmul/api.py").open("a") as source:
        source.write("\n_gemm = gemm\ngemm = lambda *arguments, **options: 2 * _gemm(*arguments, **options)\n")
    assert {row["provider"]: row["status"] for row in run("m=16")} == {"gemmexp": "ok", "earlier": "wrong"}
