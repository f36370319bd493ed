"""Runs as Hydra's manual says to ask for them."""

import json
import logging
import shlex
import sys

import hydra
import pytest
import yaml
from hydra.core.global_hydra import GlobalHydra

import gemmexp

CALLBACK = """
from hydra.experimental.callback import Callback
from scripted import Scripted

class Linear(Scripted):
    def run(self, case):
        return self.us * case.m

class Mine(Callback):
    def on_job_end(self, config, job_return, **_):
        with open(config.hydra.runtime.cwd + "/objectives.txt", "a") as file:
            print(round(job_return.return_value), file=file)
"""


def save(lab, name, text):
    (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (lab.folder / name).write_text(text)


def names(folder):
    return {path.name for path in folder.iterdir()}


def tags(lab):
    return [json.loads(row["extra"])["tag"] for row in lab.rows() if not row["is_baseline"]]


def test_equal_jobs_each_run_on_one_worker_and_leave_no_folder_of_hydras(lab):
    assert lab.main("-m", *lab.providers(p={}), "m=16,16,16") == 0
    assert len({row["run_id"] for row in lab.rows()}) == 3
    assert len((lab.folder / "contexts.txt").read_text().splitlines()) == 1
    assert names(lab.folder) == {"my", "outputs", "contexts.txt", "calls.txt"}
    assert names(lab.folder / "outputs") == {"results", "runs"}


def test_a_runs_folder_name_and_log(lab):
    settings = ["hydra.run.dir=here/${now:%f}", "hydra.job.name=mine", "hydra.verbose=gemmexp"]
    assert lab.main(*lab.providers(p={}), *settings, "output_dir=${hydra:runtime.output_dir}") == 0
    (folder,) = (lab.folder / "here").iterdir()
    assert names(folder) == {".hydra", "mine.log", "results", "runs"}
    assert "[DEBUG]" in (folder / "mine.log").read_text()
    assert yaml.safe_load((folder / ".hydra/config.yaml").read_text())["m"] == 4096


def test_a_sweeps_jobs_get_their_own_folders_and_numbers_and_can_be_resumed(lab):
    settings = ["hydra.sweep.dir=s", "hydra.sweep.subdir=m${m}", "hydra.job.chdir=true", "tag=job${hydra:job.num}"]
    assert lab.main("hydra.mode=MULTIRUN", *lab.providers(p={}), "m=1,2", *settings) == 0
    assert (lab.folder / "s/m2/calls.txt").read_text().startswith("fp8_block 2")
    assert tags(lab) == ["job0", "job1"]
    assert lab.main("resume=last") == 0
    assert (lab.calls(), tags(lab)) == (set(), ["job0", "job1"])


def test_a_callback_sees_the_geometric_mean_of_the_first_providers_times(lab):
    save(lab, "my/watcher.py", CALLBACK)
    providers = lab.providers(p={"_target_": "watcher.Linear", "us": 1}, q={"us": 5})
    callback = "+hydra.callbacks.mine._target_=watcher.Mine"
    assert lab.main("-m", *providers, callback, "provider.p.us=50,200", "m=[1,4]") == 0
    assert (lab.folder / "objectives.txt").read_text().split() == ["100", "400"]


def test_a_provider_on_the_search_path_is_imported_with_the_jobs_variables(lab):
    save(lab, "more/provider/q.yaml", "_target_: slow.Slow")
    save(lab, "more/slow.py", "import os, scripted\nSlow = lambda: scripted.Scripted(float(os.environ['US']))")
    assert lab.main("hydra.searchpath=[file://more]", "provider=q", "+hydra.job.env_set.US='55'") == 0
    assert lab.rows()[0]["median_us"] == 55


def test_one_file_is_a_whole_sweep_and_a_rows_command_runs_its_own_job(lab):
    assert lab.main("+experiment=deepseek_moe_recipes", *lab.providers(p={}), "variant=fwd", "ep=64") == 0
    assert [row["recipe"] for row in lab.rows()[::2]] == ["bf16", "fp8_sub_channel", "mxfp8", "nvfp4"]
    lab.calls()
    assert lab.main(*shlex.split(lab.rows()[2]["command"])[3:]) == 0
    assert lab.calls() == {"fp8_sub_channel 65536"}


def test_optuna_finds_the_fastest_option_that_works(lab):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweep.dir=s"]
    space = ["provider.p.us=choice(300,100)", "provider.p.does=choice(raises,prints)"]
    assert lab.main("-m", *search, *space, *lab.providers(p={"us": 1, "does": None})) == 1
    found = yaml.safe_load((lab.folder / "s/optimization_results.yaml").read_text())
    assert found["best_params"] == {"provider.p.us": 100, "provider.p.does": "prints"}
    assert found["best_value"] == pytest.approx(100)
    assert "8 rows (6 ok, 2 error)" in lab.out
    assert "(trial 3)" in lab.err and "(job " not in lab.err
    assert len((lab.folder / "contexts.txt").read_text().splitlines()) == 1


def test_joblib_runs_the_jobs_and_one_table_ends_them(lab):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    process = lab.start("-m", *launcher, *lab.providers(p={}), "m=1,2", "recipe.x.element=e5m2")
    out, errors = process.communicate()
    assert (process.returncode, out.count("4 rows (4 ok)")) == (0, 1), errors
    assert {(row["m"], row["recipe"][:10]) for row in lab.rows()} == {(1, "fp8_block+"), (2, "fp8_block+")}


def test_a_hydra_application_can_call_run_and_keeps_its_own_state(lab):
    save(lab, "theirs/app.yaml", "answer: 42")
    before = sys.argv, logging.getLogger().handlers[:]
    with hydra.initialize_config_dir(str(lab.folder / "theirs"), version_base="1.3"):
        assert len(gemmexp.run(*lab.providers(p={}))) == 2
        assert hydra.compose("app").answer == 42
    assert not GlobalHydra.instance().is_initialized()
    assert (sys.argv, logging.getLogger().handlers) == before
