"""Whole commands with real workers, on the CPU."""

import json
import re

import pandas as pd
import pytest

import gemmexp
from gemmexp.cli import main
from gemmexp.runner import host

MY_KERNEL = """
import os

import torch

import gemmexp


class Mine(gemmexp.Provider):
    def __init__(self, factor=1, dies=False):
        self.factor, self.dies = factor, dies

    def why_not(self, case):
        return "needs K % 256 == 0" if case.k % 256 else None

    def grouped_fwd(self, case, inputs):
        print("preparing")
        if self.dies:
            os._exit(9)

        def call():
            pairs = zip(inputs.x.dequantize().split(inputs.splits), inputs.w.dequantize())
            return (self.factor * torch.cat([x @ w.T for x, w in pairs])).to(inputs.out_dtype)

        return call
"""
MY_PROVIDERS = """
mine: {_target_: my_kernel.Mine}
doubled: {_target_: my_kernel.Mine, factor: 2}
dying: {_target_: my_kernel.Mine, dies: true}
nearby: {_target_: in_working_folder.Mine}
absent: {_target_: no_such_module.Mine}
"""
JIT = """
import functools
import os

import gemmexp


class Jit(gemmexp.Provider):
    def gemm_matmul(self, case, inputs):
        def call(way):
            with open(f"{type(self).__name__}-{case.m}-{way}.calls", "a") as calls:
                print(os.getpid(), file=calls)
            return (inputs.x.dequantize() @ inputs.w.dequantize().T).to(inputs.out_dtype)

        return {way: functools.partial(call, way) for way in "xy"}


class Tuner(Jit):
    tunes_by_timing = True
"""
QUICK = ("device=cpu", "timing.min_samples=3", "timing.max_samples=3")
SHAPES = ("op=grouped", "shapes=[even:128:256,odd:128:128]", "splits=[24,0,8]")


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    (tmp_path / "my/provider").mkdir(parents=True)
    (tmp_path / "my/provider/mine.yaml").write_text(MY_PROVIDERS)
    (tmp_path / "my/my_kernel.py").write_text(MY_KERNEL)
    (tmp_path / "in_working_folder.py").write_text(MY_KERNEL)


def test_the_headline_experiment_shrinks_and_gives_checked_rows(capsys):
    assert main(["+experiment=deepseek_moe", "recipe=fp8_block", "ep=64", *QUICK]) == 0
    shown = capsys.readouterr().out
    frame = pd.read_parquet("outputs/results")
    assert "sizes were shrunk" in shown
    assert len(frame) == 4 * 6
    assert frame.warnings.str.contains("shrunk").all()
    assert frame[frame.status != "ok"].reason.notna().all()
    ours = frame[frame.provider == "gemmexp"]
    assert list(ours.variant) == ["fwd", "dgrad", "wgrad", "layer_step"]
    assert (ours.kernel_rel_l2 < 0.01).all()
    assert ours.format_rel_l2.between(0.03, 0.045).all()
    assert ((ours.speedup_low <= ours.speedup) & (ours.speedup <= ours.speedup_high)).all()
    assert list(ours.tflops) == pytest.approx(list(ours.flops / ours.median_us / 1e6))

    assert main(["report"]) == 0
    assert shown.startswith(capsys.readouterr().out)


def test_a_sweep_of_the_smoke_experiment_ends_in_one_table(capsys):
    table = gemmexp.run("-m", "+experiment=smoke", "recipe=bf16,fp8_sub_channel", *QUICK)
    assert capsys.readouterr().out.count("TFLOP/s") == 1
    assert table == gemmexp.load("outputs/results")
    assert set(table["status"].to_pylist()) <= {"ok", "unavailable", "unsupported"}
    cases = len(set(table["case_id"].to_pylist())) // 2
    assert cases and gemmexp.best(table)["recipe"].to_pylist() == ["bf16"] * cases + ["fp8_sub_channel"] * cases


def test_a_users_providers_are_found_checked_and_contained():
    assert main(["provider=[mine]", "--config-dir", "my", *SHAPES, *QUICK]) == 1
    rows = {(row["layer"], row["provider"]): row for row in gemmexp.load().to_pylist()}
    statuses = {provider: row["status"] for (layer, provider), row in rows.items() if layer == "even"}
    failures = {"doubled": "wrong", "dying": "crashed", "absent": "error"}
    assert statuses == {"mine": "ok", "nearby": "ok", "baseline": "ok"} | failures
    assert (rows["odd", "mine"]["status"], rows["odd", "mine"]["reason"]) == ("unsupported", "needs K % 256 == 0")
    assert rows["even", "mine"]["speedup"] > 0
    assert rows["even", "doubled"]["median_us"] is None
    assert json.loads(rows["even", "doubled"]["provider_options"]) == {"factor": 2}


def test_plan_shows_the_imbalance_and_what_would_be_skipped(tmp_path, capsys):
    assert main(["plan", "provider=[mine,triton]", "--config-dir", "my", *SHAPES, "device=cpu"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "fwd even 32 128 256 3 2.25 0.00210" in text
    assert "mine would skip 1 case (fwd fp8_block odd m=32 n=128 k=128): unsupported: needs K % 256 == 0" in text
    assert "triton would skip every case: unavailable" in text
    assert not (tmp_path / "outputs").exists()


def test_an_absent_card_is_bad_input(tmp_path, capsys):
    assert main(["device=cuda:99"]) == 2
    assert capsys.readouterr().err.startswith("gemmexp: device=cuda:99: ")
    assert not (tmp_path / "outputs").exists()


def test_doctor_lists_the_providers_and_catches_the_planted_faults(capsys):
    main(["doctor", "--device", "cpu"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(re.fullmatch(rf"gemmexp {gemmexp.__version__}\+\w{{8}}; takes every recipe", line) for line in lines)
    assert "triton unavailable: needs an NVIDIA GPU" in lines
    for name in ("inductor", "stk", "transformer_engine"):
        assert any(line.startswith(f"{name} unavailable: needs") for line in lines)
    assert sum(line.startswith("catches") and " ok: " in line for line in lines) == 13
    assert any("a noise floor of" in line for line in lines)


def test_a_shrunk_moe_model_has_a_total_and_a_list_of_shapes_has_none(capsys):
    once = ("device=cpu", "provider=[gemmexp]", "m=16", "timing.min_samples=1", "timing.max_samples=1")
    assert main(["model=qwen3_235b_a22b", "tp=8", *once]) == 0
    shown = capsys.readouterr().out
    assert "whole model" in shown and "not measured" not in shown
    assert main(["model=llama_fp8_shapes", *once]) == 0
    assert "whole model" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layers", "left_out", "missing"),
    [
        (3, [0, 2], "w0 (not measured), w2 (not measured)"),
        (23, [1, 21, 22], "w1 (not measured), 2 more (not measured)"),
        (23, [22], "1 of its layers (not measured)"),
    ],
)
def test_a_model_has_no_total_until_every_layer_has_run(tmp_path, capsys, layers, left_out, missing):
    lines = [f"  w{index}: {{n: 128, k: 128, count: 2}}" for index in range(layers)]
    lines += ["  head: {n: 256, k: 128, keeps_16_bits: true}", "  shape: {n: 384, k: 128, count: null}"]
    (tmp_path / "my/model").mkdir()
    (tmp_path / "my/model/tiny.yaml").write_text("\n".join(["layers:", *lines]))

    def total_after(indices):
        chosen = f"layers=[{','.join(f'w{index}' for index in indices)}]"
        gemmexp.run("--config-dir", "my", "model=tiny", "provider=reference", "m=16", chosen, *QUICK)
        capsys.readouterr()
        assert main(["report", "outputs", "--format", "json", "--section", "models"]) == 0
        (line,) = json.loads(capsys.readouterr().out)["models"]
        return line

    partial = total_after(index for index in range(layers) if index not in left_out)
    assert (partial["missing"], partial["time_us"], partial["speedup"]) == (missing, None, None)
    whole = total_after(left_out)
    assert (whole["missing"], whole["partial_us"]) == (None, None)
    assert whole["time_us"] == pytest.approx(2 * layers * gemmexp.best(gemmexp.load("last"))["median_us"][0].as_py())


def test_compiling_ahead_calls_every_way_in_another_process_and_spares_a_provider_that_tunes(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "free_memory_bytes", lambda: 64 << 30)
    (tmp_path / "my/jit.py").write_text(JIT)
    (tmp_path / "my/provider/jit.yaml").write_text("a: {_target_: jit.Jit}\nb: {_target_: jit.Tuner}")
    arguments = ("--config-dir", "my", "provider=jit", "shapes=w:128:128", "m=[8,16]", "compile_ahead=1")
    assert gemmexp.run(*arguments, *QUICK)["status"].to_pylist() == ["ok"] * 6
    callers = {file.name: file.read_text().split() for file in tmp_path.glob("*.calls")}
    helper, worker = callers["Jit-8-x.calls"][0], callers["Jit-8-x.calls"][-1]
    assert helper != worker
    assert len(callers) == 8
    for name, pids in callers.items():
        assert pids.count(helper) == name.startswith("Jit")
