import contextlib
import json
import os
import pty
import shlex
import subprocess
import sys
from datetime import datetime

import pyarrow.parquet as pq
import pytest

import gemmexp
from gemmexp.results.schema import SCHEMA
from gemmexp.runner import runs


def test_a_clock_at_2_ms_gives_1_tflops_in_the_table_and_in_parquet(lab):
    assert lab.main(*lab.providers(p={"us": 2000}), "m=1000", "shapes=cube:1000:1000") == 0
    (file,) = (lab.folder / "outputs/results").iterdir()
    assert pq.read_schema(file) == SCHEMA
    row, baseline = lab.rows()
    assert (row["median_us"], row["tflops"], row["flops"], row["speedup"]) == (2000, 1.0, 2 * 10**9, 1.5)
    assert row["p20_us"] <= row["median_us"] <= row["p80_us"]
    assert (baseline["is_baseline"], baseline["case_id"], baseline["bytes"]) == (True, row["case_id"], 6 * 10**6)
    assert ["p", "2000", "1.00", "1.50x", "2.0e-03", "3.7e-02"] in [line.split() for line in lab.out.splitlines()]
    assert "[1/1] matmul fp8_block cube" in lab.err
    assert "\x1b" not in lab.out + lab.err


def test_equal_shapes_are_measured_once_and_each_keeps_its_row(lab):
    assert lab.main(*lab.providers(p={}), "shapes=[a:128:128,b:128:128]", "baseline=false") == 0
    assert [row["layer"] for row in lab.rows()] == ["a", "b"]
    assert len((lab.folder / "calls.txt").read_text().splitlines()) == 10


def test_two_runs_in_the_same_instant_keep_two_whole_files(lab, monkeypatch):
    class Frozen(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2030, 1, 1, tzinfo=tz)

    monkeypatch.setattr(runs, "datetime", Frozen)
    assert [lab.main(*lab.providers(p={})) for _ in range(2)] == [0, 0]
    assert [len(pq.read_table(file)) for file in (lab.folder / "outputs/results").iterdir()] == [2, 2]


def test_each_case_runs_whole_on_one_of_several_cards(lab):
    assert lab.main(*lab.providers(p={}, q={}), "m=[1,2,3,4]", "device=[cuda:0,cuda:1]") == 0
    places = {(row["m"], row["device_uuid"]) for row in lab.rows()}
    assert sorted(m for m, _ in places) == [1, 2, 3, 4]
    assert {gpu for _, gpu in places} == {"cuda:0", "cuda:1"}
    assert len(lab.rows()) == 12


def test_a_lost_card_leaves_its_cases_to_the_others(lab):
    assert lab.main(*lab.providers(p={"does": "loses_the_card", "at_m": 2}), "m=[1,2,3]", "device=[cuda:0,cuda:1]") == 1
    assert [key for key, status in lab.statuses("m", "provider").items() if status != "ok"] == [(2, "p")]
    assert {row["device_uuid"] for row in lab.rows()} == {"cuda:0"}
    assert len(lab.rows()) == 6


def test_an_absent_card_in_any_job_is_bad_input(lab):
    (lab.folder / "machine.json").write_text('{"absent": ["cuda:7"]}')
    assert lab.main("-m", *lab.providers(p={}), "device=cuda:0,cuda:7") == 2
    assert lab.err == "gemmexp: device=cuda:7: there is no such GPU\n"
    assert not (lab.folder / "outputs").exists()


def test_output_dir_is_checked_before_measuring(lab):
    (lab.folder / "taken").write_text("mine")
    assert lab.main(*lab.providers(p={}), "output_dir=taken/sub") == 2
    assert "taken is not a folder" in lab.err
    assert (lab.folder / "taken").read_text() == "mine"
    assert not lab.calls()


def test_only_the_cpu_shrinks_and_keeps_cpu_only_providers(lab):
    arguments = [*lab.providers(p={}, q={}), "cpu_only=q", "baseline=false"]
    assert lab.main(*arguments, "device=cpu", "output_dir=cpu") == 0
    assert "sizes were shrunk: m 4096 -> " in lab.out
    small = gemmexp.load("cpu").to_pylist()
    assert [row["provider"] for row in small] == ["p", "q"]
    assert all("shrunk" in row["warnings"] and row["m"] < 4096 for row in small)
    assert lab.main(*arguments) == 0
    assert [(row["provider"], row["m"], row["warnings"]) for row in lab.rows()] == [("p", 4096, None)]


def test_a_rows_command_measures_that_row_alone(lab):
    arguments = [*lab.providers(p={}, q={"us": 1}), "+experiment=deepseek_moe", "provider.q.us=7", "device=cpu"]
    row = gemmexp.run(*arguments).to_pylist()[-2]
    (again,) = (
        found for found in gemmexp.run(*shlex.split(row["command"])[3:]).to_pylist() if not found["is_baseline"]
    )
    assert [again[name] for name in ("case_id", "provider", "median_us")] == [row["case_id"], "q", 7]
    assert json.loads(again["provider_options"]) == {"us": 7}


def test_extra_marks_profiled_rows_and_each_layers_part_in_the_model(lab):
    assert (
        lab.main(*lab.providers(p={}), "model=llama2_7b", "layers=[o,lm_head]", "profile=true", "baseline=false") == 0
    )
    profiled = {"profiled": True, "nvtx": True}
    rows = [(row["recipe"], json.loads(row["extra"])) for row in lab.rows()]
    layers = {"hash": "66139d", "count": 4, "names": ["qkv", "o", "gate_up", "down"], "kept": ["lm_head"]}
    assert [extra.pop("model_layers") for _, extra in rows] == [layers] * 2
    assert rows == [
        ("fp8_block", profiled),
        ("bf16", profiled | {"keeps_16_bits": True, "job_recipe": "fp8_block"}),
    ]


def test_a_quantizer_has_a_rate_of_bytes_and_none_of_flops(lab):
    assert lab.main(*lab.providers(p={"us": 3}), "op=quantize", "shapes=x:1000:1000", "recipe=fp8_tensor") == 0
    row = lab.rows()[0]
    assert (row["m"], row["flops"], row["tflops"], round(row["gb_per_s"])) == (None, None, None, 1000)


def test_run_returns_failures_as_rows_and_raises_on_bad_input(lab):
    table = gemmexp.run(*lab.providers(p={"does": "raises"}, q={}))
    assert table["status"].to_pylist() == ["error", "ok", "ok"]
    assert gemmexp.best(table)["provider"].to_pylist() == ["q"]
    with pytest.raises(ValueError, match="did you mean 'recipe'"):
        gemmexp.run("recipie=bf16")


def test_a_terminal_gets_a_progress_bar(lab, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    process = lab.start(*lab.providers(p={}), "m=[1,2]", stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert b"2/2" in shown
    assert b"[2/2]" not in shown


def test_a_closed_pipe_does_not_end_the_measuring(lab):
    process = lab.start(*lab.providers(p={}), "m=[1,2,3]", stderr=subprocess.STDOUT)
    process.stdout.close()
    process.stdout = None
    process.wait()
    assert len(lab.rows()) == 6


def test_the_supervisor_never_imports_torch(lab):
    code = "import sys, gemmexp; print(len(gemmexp.run('provider=[]')), 'torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "1 False"
