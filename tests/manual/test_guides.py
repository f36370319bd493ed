"""The guides, followed from top to bottom. tests/models/test_to_a_plan.py has the one that needs a real model."""

import csv
import json
import sys
from pathlib import Path

import pytest

import gemmexp
from gemmexp.cli import main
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


def test_your_kernel(follow):
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6"):
        pytest.skip("needs an interpreter that can loop to a run-time bound")
    follow("your_kernel")
    (best,) = csv.DictReader(Path("tiles.csv").read_text().splitlines())
    assert json.loads(best["provider_options"])["tile"] in (64, 128)
    assert "provider.mine.tile" in Path("search/optimization_results.yaml").read_text()
    rows = gemmexp.load("before", "outputs", "after").to_pylist()
    assert [row["status"] for row in rows if row["provider"] == "mine"] == ["ok"] * (1 + 2 + 4 * 2 + 1)


def test_pytorch(follow):
    dense, packed, *_ = follow("pytorch")
    assert (dense["y"] - dense["exact"]).norm() < 0.05 * dense["exact"].norm()
    exact = packed["x"].float() @ packed["packed"].dequantize().T
    assert (packed["y"] - exact).norm() < 0.01 * exact.norm()


def test_sweeps(follow):
    follow("sweeps")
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
    (example,) = (each for each in examples("docs/providers.md") if each.file)
    save(example)
    Path("my/provider").mkdir()
    Path("my/provider/mine.yaml").write_text("_target_: my_fp8.RowMajor")
    rows = gemmexp.run("--config-dir", "my", "provider=mine", "shapes=[a:128:256]", "m=64", "baseline=false", *BRIEF)
    assert rows["status"].to_pylist() == ["ok"]
