"""What a release stored must open whole, and join with what is measured today.

`stored/` has a Parquet file and an output folder from each release, which are never changed. The folder is a sweep over
two limits of the gate, interrupted halfway through its second job. The JSON lines have what the release recorded for a
run of each of its config files, and a hash of the run's case ids.
"""

import ast
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import gemmexp
from gemmexp.cli import main
from gemmexp.config.compose import Composer
from gemmexp.measure.bench import Bench
from gemmexp.planning.plan import plan
from gemmexp.results.rows import RowMaker
from gemmexp.results.store import publish, read_frame
from gemmexp.runner.resume import runs_of
from gemmexp.spec.messages import Machine, Outcome

ROOT = Path(__file__).parents[2]
STORED = sorted(Path(__file__).with_name("stored").glob("*.parquet"))
JOINED_ON = ("case_id", "splits", "recipe_options", "timing", "timing_options", "provider_options", "data")
pytestmark = pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)

LATER_FIELDS = {
    "RecipeConfig": "later: int = 3",
    "Format": "later: bool = False",
    "TimingPolicy": "later: float = 0.5",
    "Layer": "later: tuple[int, ...] = (1, 2)",
    "Catalog": "later: str = 'none'",
    "ProviderConfig": "later: int = 1",
    "Settings": "later: int",
}


def test_every_stored_value_is_loaded(file):
    stored = pq.read_table(file)
    assert gemmexp.load(file).select(stored.column_names).to_pylist() == stored.to_pylist()


def test_each_rows_command_still_means_the_same_measurement(file):
    rows = [row for row in gemmexp.load(file).to_pylist() if not row["is_baseline"]]
    assert {row["op"] for row in rows} == {"gemm", "grouped", "block_sparse", "quantize"}
    composer, machine = Composer(), Machine(host="", device="", torch_version="")
    for row in rows:
        (job,) = composer.jobs([word for word in shlex.split(row["command"]) if "=" in word])
        (planned,) = plan(job)
        outcome = Outcome(provider=row["provider"], status="unsupported")
        (today,) = RowMaker(job, "r", None).rows(planned, [outcome], machine)
        assert [today[name] for name in JOINED_ON] == [row[name] for name in JOINED_ON], row["command"]


def test_a_run_of_each_config_file_resumes_with_its_providers_and_cases(file, tmp_path):
    stored = json.loads(next(file.with_suffix("").glob("runs/*/run.json")).read_text()) | {"sweep_id": None}
    (folder := tmp_path / "runs" / stored["run_id"]).mkdir(parents=True)
    controls = ["resume=last", f"output_dir={tmp_path}"]
    alone = Composer().jobs(controls)
    for run in map(json.loads, file.with_suffix(".jsonl").read_text().splitlines()):
        (folder / "run.json").write_text(json.dumps(stored | run))
        whole = [Composer().jobs([*run["overrides"], *controls])] if run["work"]["experiment"] else []
        for jobs in (alone, *whole):
            (resumed,) = runs_of(jobs, sweep=False)
            assert list(resumed.job.settings.provider) == list(run["work"]["provider"]), run["overrides"]
            ids = " ".join(sorted(planned.case_id for planned in plan(resumed.job)))
            assert hashlib.sha256(ids.encode()).hexdigest()[:16] == run["cases"], run["overrides"]


def test_a_provider_that_is_typed_cannot_join_a_run(file, tmp_path, capsys):
    outputs = shutil.copytree(file.with_suffix(""), tmp_path / "outputs")
    run = json.loads(next(outputs.glob("runs/*/run.json")).read_text())
    providers = f"provider=[{','.join(run['work']['provider'])},vllm]"
    assert main([*run["overrides"], providers, f"resume={run['run_id']}", f"output_dir={outputs}"]) == 2
    assert "different config: provider was" in capsys.readouterr().err


def test_reports_still_see_which_rows_were_shrunk(file, capsys):
    assert main(["report", str(file), "--format", "json", "--section", "best"]) == 0
    lines = json.loads(capsys.readouterr().out)["best"]
    assert {line["model"] for line in lines if line["shrunk"]} == {"llama3_70b"}


def test_options_are_read_in_one_form_and_unknown_ones_are_kept(file, tmp_path):
    row = pq.read_table(file).to_pylist()[0]
    timing = json.loads(row["timing_options"])
    assert timing.pop("warmup_calls") == 1
    texts = [json.dumps(timing, indent=1), json.dumps(timing | {"unknown": 1})]
    publish([row | {"timing_options": text} for text in texts], tmp_path / "r.parquet", tmp_path / "draft")
    for table in (gemmexp.load(tmp_path), read_frame([tmp_path / "r.parquet"], ["timing_options"]).to_arrow()):
        respelt, later = table["timing_options"].to_pylist()
        assert (respelt, json.loads(later)["unknown"]) == (row["timing_options"], 1)


def _later_release(folder):
    """Today's source with a new field in each kind of setting, a new option of a provider, and a stricter gate."""
    for name in ("gemmexp", "kernels/gemmexp_kernels", "conf"):
        shutil.copytree(ROOT / name, folder / Path(name).name)
    missing = dict(LATER_FIELDS)
    for path in folder.rglob("*.py"):
        if any(f"class {name}" in path.read_text() for name in missing):
            tree = ast.parse(path.read_text())
            for node in tree.body:
                if isinstance(node, ast.ClassDef) and node.name in missing:
                    node.body += ast.parse(missing.pop(node.name)).body
                if isinstance(node, ast.ClassDef) and node.name == "RecipeConfig":
                    node.body += ast.parse("max_rel_l2: float = 0.009").body
            path.write_text(ast.unparse(tree))
    assert not missing
    with (folder / "conf/config.yaml").open("a") as config:
        config.write("later: 7\n")
    with (folder / "conf/provider/torch.yaml").open("a") as provider:
        provider.write("  later: null\n")
    with (folder / "gemmexp/providers/pytorch.py").open("a") as provider:
        provider.write("Torch.__init__ = lambda self, later=None, was=Torch.__init__: was(self)\n")
    return [str(folder)]


@pytest.mark.parametrize("release", [lambda _: sys.path, _later_release], ids=["today", "later"])
def test_an_interrupted_sweep_resumes_ranks_and_compares(file, release, tmp_path, capsys):
    outputs = shutil.copytree(file.with_suffix(""), tmp_path / "outputs")
    processor, here = gemmexp.load(outputs)["device"][0].as_py(), Bench("cpu").machine.device
    for path in outputs.glob("runs/*/*.json*"):
        path.write_text(path.read_text().replace(processor, here))
    before = gemmexp.load(outputs).drop_columns("device").to_pylist()

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(release(tmp_path / "source"))}
    command = [sys.executable, "-m", "gemmexp", "resume=last"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = gemmexp.load(outputs).drop_columns("device").to_pylist()
    assert (rows[: len(before)], len(before), len(rows)) == (before, 24, 32)
    assert not list(outputs.glob("runs/*/unfinished"))
    for name in ("timing_options", "provider_options"):
        assert {row[name] for row in rows} == {before[0][name]}
    assert len({json.loads(row["extra"])["model_layers"]["hash"] for row in rows}) == 1

    # The second job's limit is looser, and its rows are later measurements of the first job's work.
    first, second = sorted(outputs.glob("results/*"))
    assert main(["compare", str(first), str(second), "--allow-mixed"]) == 0
    compared = capsys.readouterr().out
    assert "0 lost or wrong, 0 new" in compared
    assert "| recipe.max_rel_l2 |" in compared
    table = gemmexp.load(outputs)
    table = table.set_column(table.column_names.index("device"), "device", [[here] * len(table)])
    assert set(gemmexp.best(table)["run_id"].to_pylist()) == {second.stem}
