"""The guides, followed from top to bottom. tests/models/test_to_a_plan.py has the one that needs a real model."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch

import gemmexp
from gemmexp.cli import main
from gemmexp.config.compose import Composer
from tests.manual.pages import ROOT, examples, save

BRIEF = ["timing.min_samples=2", "timing.max_samples=2"]


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Returns the names that each Python example left. A shown output is checked unless it holds times of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delitem(sys.modules, "my_kernel", raising=False)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")

    def follow(guide):
        names, left = {}, []
        for example in examples(f"docs/guides/{guide}.md"):
            timed = False
            if example.file:
                save(example)
            elif example.language == "python":
                exec(example.code, names)
                left.append(dict(names))
            for command in example.commands if example.runs_anywhere else ():
                timed = not command[0].isalpha() and command != ["resume=last"]
                assert main(command + BRIEF * timed) == 0, command
            printed = {line.rstrip() for line in capsys.readouterr().out.splitlines()}
            if example.runs_anywhere and not timed:
                assert set(example.shown.splitlines()) - {"..."} <= printed, example.code
        return left

    return follow


def _need_triton(on_cpu):
    triton = pytest.importorskip("triton")
    if on_cpu and (not triton.knobs.runtime.interpret or triton.__version__.startswith("3.6")):
        pytest.skip("needs an interpreter that can loop to a run-time bound")


def _save_files(page):
    for example in examples(page):
        if example.file:
            save(example)


def test_your_kernel(follow):
    _need_triton(on_cpu=not torch.cuda.is_available())
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    follow("your_kernel")
    search = Composer(Path("my")).command(["+experiment=tiles"])
    assert search.searching and search.jobs[0].settings.provider["mine"].options == {"tile": 32}
    (best,) = csv.DictReader(Path("tiles.csv").read_text().splitlines())
    assert json.loads(best["provider_options"])["tile"] in (64, 128)
    assert "provider.mine.tile" in Path("search/optimization_results.yaml").read_text()
    rows = gemmexp.load("before", "outputs", "after").to_pylist()
    assert [row["status"] for row in rows if row["provider"] == "mine"] == ["ok"] * (1 + 2 + 4 * 2 + 1)


def test_your_kernel_is_right_in_both_tiles_where_they_overhang(follow, device):
    _need_triton(on_cpu=device.type == "cpu")
    _save_files("docs/guides/your_kernel.md")
    mine = ("--config-dir", "my", "recipe=fp16", "provider=mine", "+provider.mine._sweep_={tile:[64,128]}")
    rows = gemmexp.run(*mine, "m=40", "shapes=[small:96:128]", f"device={device.type}", "baseline=false", *BRIEF)
    found = [(row["provider_options"], row["status"]) for row in rows.to_pylist()]
    assert found == [('{"tile":64}', "ok"), ('{"tile":128}', "ok")]


def test_pytorch(follow):
    dense, packed, *_ = follow("pytorch")
    assert (dense["y"] - dense["exact"]).norm() < 0.05 * dense["exact"].norm()
    exact = packed["x"].float() @ packed["packed"].dequantize().T
    assert (packed["y"] - exact).norm() < 0.01 * exact.norm()


def test_sweeps(follow):
    follow("sweeps")
    assert len(Composer(Path("my")).jobs(["+experiment=recipes"])) == 4
    jobs = {(row["run_id"], row["recipe"], row["seed"]) for row in gemmexp.load("outputs").to_pylist()}
    assert sorted(job[1:] for job in jobs) == [("bf16", 0), ("fp8_block", 0), ("fp8_rowwise", 0), ("fp8_tensor", 0)]


def test_analysis(follow):
    _, *libraries = follow("analysis")
    wanted = {}
    for row in gemmexp.load("benchmarks/figures.parquet").to_pylist():
        if row["status"] == "ok" and not row["is_baseline"] and row["speedup"] and row["m"]:
            wanted[row["recipe"], row["m"]] = max(row["speedup"], wanted.get((row["recipe"], row["m"]), 0))
    assert len(libraries) == 3
    for names in libraries:
        lines = names["speedups"].to_pandas() if hasattr(names["speedups"], "to_pandas") else names["speedups"]
        assert {(recipe, m): most for recipe, m, most in lines.dropna().itertuples(index=False)} == wanted
    assert "gemmexp" in Path("best.csv").read_text()
    assert "<svg" in Path("charts/share.svg").read_text()
    assert "qwen3_30b_a3b" in Path("report.html").read_text()


def test_the_fp8_provider_of_the_reference(follow):
    _save_files("docs/providers.md")
    Path("my/provider").mkdir()
    Path("my/provider/mine.yaml").write_text("_target_: my_fp8.RowMajor")
    rows = gemmexp.run("--config-dir", "my", "provider=mine", "shapes=[a:128:256]", "m=64", "baseline=false", *BRIEF)
    assert rows["status"].to_pylist() == ["ok"]
