"""What a row says of where it came from."""

import json
import shlex
import subprocess

from gemmexp.config.compose import Composer
from gemmexp.planning.plan import plan
from gemmexp.results.commit import git_commit
from gemmexp.results.rows import RowMaker
from gemmexp.spec.messages import Machine, Outcome


def _rows(overrides, *outcomes, config_dir=None):
    (job,) = Composer(config_dir).jobs(["shapes=[w:128:128]", *overrides])
    outcomes = outcomes or [Outcome(provider="torch", status="unsupported")]
    return RowMaker(job, "r", None).rows(plan(job)[0], outcomes, Machine(host="", device="", torch_version=""))


def _git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_rows_have_the_tag_and_the_working_folders_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert _rows([])[0]["extra"] == "{}"
    _git("init")
    assert git_commit() is None
    (tmp_path / "kernel.py").write_text("first")
    _git("add", ".")
    _git("commit", "-m", "Add a kernel")
    (tmp_path / "untracked.txt").touch()
    head = _git("rev-parse", "HEAD")
    assert json.loads(_rows(["tag=wider"])[0]["extra"]) == {"git_commit": head, "tag": "wider"}
    (tmp_path / "kernel.py").write_text("second")
    assert git_commit() == f"{head}-dirty"
    monkeypatch.setenv("PATH", "")
    assert git_commit() is None


def test_shrunk_sizes_are_stored_as_data():
    (job,) = Composer().jobs(["model=square", "m=16"])
    planned, machine = plan(job, shrunk=True)[-1], Machine(host="", device="", torch_version="")
    (row,) = RowMaker(job, "r", None).rows(planned, [Outcome(provider="torch", status="unsupported")], machine)
    asked = planned.labels[0].shard
    assert json.loads(row["extra"])["shrunk"] == {"n": [asked.n, row["n"]], "k": [asked.k, row["k"]]}


def test_each_swept_option_has_a_row_whose_command_measures_it_alone(tmp_path):
    (tmp_path / "provider").mkdir()
    (tmp_path / "provider/mine.yaml").write_text(
        "mine: {_target_: a.B, tile: 64, warps: 4, _sweep_: {tile: [64, 128]}}"
    )
    swept = [{"tile": tile, "warps": 4} for tile in (64, 128)]
    outcomes = [Outcome(provider="mine", options=options, status="oom") for options in swept]
    for row, options in zip(_rows(["provider=[mine]"], *outcomes, config_dir=tmp_path), swept, strict=True):
        (job,) = Composer(tmp_path).jobs([word for word in shlex.split(row["command"]) if "=" in word])
        again = job.settings.provider["mine"]
        assert (json.loads(row["provider_options"]), again.options, again.sweep) == (options, options, {})
