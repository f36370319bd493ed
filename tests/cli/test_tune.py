import json
import subprocess
import sys

import pyarrow as pa
import pytest
import torch

import gemmexp
from gemmexp.cli import main, tune
from gemmexp.results.tuning import winners
from gemmexp.runner.resume import runs_of
from gemmexp.runner.runs import record_runs
from gemmexp.runner.supervisor import Summary
from gemmexp_kernels.matmul import tables

SMALL = ["shapes=[a:256:512]", "m=[1,16,300]"]


def rows(*measured, gpu="Fake GPU"):
    """Each is (case, config, microseconds or a status)."""
    return pa.Table.from_pylist(
        [
            {"device": gpu, "run_id": "r", "case_id": case, "reason": None}
            | ({"status": time, "median_us": None} if isinstance(time, str) else {"status": "ok", "median_us": time})
            | {"extra": json.dumps({"config": config, "gemm_kind": "dense", "gemm_problem": case.split("/")[0]})}
            for case, config, time in measured
        ]
    )


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    """Runs the command on given rows, and returns its exit status and the jobs that it would have measured."""
    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path))

    def run(table, *arguments):
        jobs = []
        monkeypatch.setattr(tune, "launch", lambda command: jobs.extend(command.jobs) or Summary())
        monkeypatch.setattr(tune.Ending, "table", lambda _: table)
        return main(["tune", *map(str, arguments)]), jobs

    return run


def test_cases_that_share_a_key_choose_together_among_the_configs_that_always_passed():
    first = [("16/1", "a", 4.0), ("16/1", "b", 5.0), ("16/1", "c", 1.0)]
    second = [("16/16", "a", 9.0), ("16/16", "b", 5.0), ("16/16", "c", "wrong"), ("32/32", "a", 7.0)]
    shared, alone = winners(rows(*first, *second))["Fake GPU"]
    assert shared[1:] == ("16", "b", pytest.approx(5), pytest.approx(1.2))
    assert alone[1:] == ("32", "a", pytest.approx(7), None)


@pytest.mark.parametrize(("first_us", "chosen", "runner_up"), [(101.0, "z", 100 / 101), (103.0, "a", 1.03)])
def test_the_cost_models_favourite_wins_a_tie(first_us, chosen, runner_up):
    (winner,) = winners(rows(("16", "z", first_us), ("16", "a", 100.0), ("16", "b", 200.0)))["Fake GPU"]
    assert (winner.config, winner.runner_up) == (chosen, pytest.approx(runner_up))


def test_winners_join_the_gpus_table(tuning, capsys):
    assert tuning(rows(("16", "a", 2.0), ("16", "b", 1.0), ("32", "a", 1.0)))[0] == 0
    assert "+100.0%" in capsys.readouterr().out
    assert tuning(rows(("32", "c", 1.0), ("32", "d", "wrong")))[0] == 1
    assert tables.load("Fake GPU") == {"dense": {"16": "b", "32": "c"}}
    assert tables.load("Other GPU") == {}


def test_a_file_that_is_in_the_way_is_kept(tuning, tmp_path, capsys):
    (path := tmp_path / "fake_gpu.json").write_text("mine")
    assert tuning(rows(("16", "a", 2.0)), "--output", tmp_path)[0] == 0
    assert path.with_suffix(".old").read_text() == "mine" and "fake_gpu.old" in capsys.readouterr().err
    assert tables.read(path, "Fake GPU", None) == {"dense": {"16": "a"}} and tables.load("Fake GPU") == {}


def test_a_damaged_table_that_cannot_be_set_aside_is_kept_and_named(tuning, tmp_path, capsys):
    (path := tmp_path / "fake_gpu.json").write_text("mine")
    path.with_suffix(".old").mkdir()
    assert tuning(rows(("16", "a", 2.0)), "--output", tmp_path)[0] == 2
    assert path.read_text() == "mine" and f"cannot write {path}" in capsys.readouterr().err


def test_a_runs_arguments_become_a_sweep_of_our_configs_over_its_gemms(tuning):
    arguments = ["+experiment=deepseek_moe", "variant=layer_step", "provider=[torch]", "provider.gemmexp.shortlist=5"]
    (job,) = tuning(rows(("16", "a", 2.0)), *arguments)[1]
    settings = job.settings
    assert (settings.variant, settings.device, settings.baseline) == (("fwd", "dgrad", "wgrad"), ("cuda",), False)
    assert {name: each.options for name, each in settings.provider.items()} == {
        "gemmexp": {"config": "all", "shortlist": 5}
    }


@pytest.mark.parametrize("repeated", [False, True])
def test_tuning_is_resumed_with_or_without_its_arguments(tuning, tmp_path, repeated):
    table, arguments, folder = rows(("16", "a", 2.0)), [*SMALL, "variant=layer"], f"output_dir={tmp_path}"
    record_runs(begun := runs_of(tuning(table, *arguments, folder)[1], sweep=False))
    (resumed,) = runs_of(tuning(table, *arguments * repeated, folder, "resume=latest")[1], sweep=False)
    assert (resumed.manifest.run_id, resumed.job.settings.variant) == (begun[0].manifest.run_id, ("matmul",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+experiment=fp8_quantize"], "no GEMM"),
        (["device=cpu"], "nothing to tune"),
        (["hydra/launcher=slurm"], "no launcher"),
        (["--output", __file__], "a file"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_it_runs(tuning, capsys, arguments, message):
    assert tuning(None, *arguments) == (2, []) and message in capsys.readouterr().err


def test_the_provider_sweeps_forces_and_names_its_configs(tmp_path):
    common = [
        "shapes=[a:128:128]",
        "m=16",
        "provider=gemmexp",
        "device=cpu",
        "baseline=false",
        f"output_dir={tmp_path}",
    ]
    table = gemmexp.run("-m", *common, "provider.gemmexp.config=null,all,hopper_1x1")
    plain, swept, absent = sorted(table.to_pylist(), key=lambda row: row["run_id"])
    assert json.loads(plain["extra"])["config"] == "reference" and plain["provider_options"] == "{}"
    assert plain["provider_version"].startswith(f"{gemmexp.__version__}+")
    assert json.loads(swept["provider_options"]) == {"config": "reference"}
    assert winners(table)[swept["device"]][0][:3] == ("dense_fp8block_fp8block", "16x128x128", "reference")
    assert absent["status"] == "unsupported" and "it has hopper_64x16" in absent["reason"]


@pytest.mark.gpu
def test_later_runs_use_what_was_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path))
    common = [*SMALL, f"output_dir={tmp_path}"]
    command = [sys.executable, "-m", "gemmexp", "tune", *common, "provider.gemmexp.shortlist=3"]
    subprocess.run(command, check=True)
    gpu = torch.cuda.get_device_name()
    tuned = tables.read(tables.users_file(gpu), gpu, tables.sources_digest())["dense_fp8block_fp8block"]
    ran = gemmexp.run(*common, "provider=gemmexp", "baseline=false").sort_by("m")["extra"].to_pylist()
    assert [json.loads(each)["config"] for each in ran] == [tuned[f"{m}x256x512"] for m in (16, 16, 304)]
