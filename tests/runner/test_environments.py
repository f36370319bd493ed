"""A provider in a real second environment, and entries that only a worker can find fault with."""

import json
import shlex
import venv
from pathlib import Path

import pytest
import torch

import gemmexp
from gemmexp.cli import main
from gemmexp.runner.sweep import _with_operands_compared
from gemmexp.spec.messages import Outcome

PROVIDER = """
import importlib.util, sys
import only_there
from gemmexp.providers.own import Reference

class Guest(Reference):
    def version(self):
        return f"{sys.prefix} {importlib.util.find_spec('polars')}"
"""


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python", next(folder.glob("lib/*/site-packages"))


def test_a_provider_runs_in_its_own_environment_beside_a_baseline_of_its_own(tmp_path, monkeypatch, capsys):
    python, site = environment(tmp_path / "an env")
    for name in ("torch", "torchgen", "functorch", "nvidia", "sympy", "mpmath"):
        if (installed := Path(torch.__file__).parents[1] / name).exists():
            (site / name).symlink_to(installed)
    (site / "only_there.py").touch()
    (tmp_path / "my/provider").mkdir(parents=True)
    (tmp_path / "my/guest.py").write_text(PROVIDER)
    (tmp_path / "my/provider/guest.yaml").write_text("guest: {_target_: guest.Guest}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    there = f"provider.guest.python='{python}'"
    assert main(["--config-dir", "my", "provider=[reference,guest]", there, "shapes=[a:128:256]", "m=16"]) == 0
    assert "unpaired" in capsys.readouterr().out
    here, baseline_here, guest, baseline_there = gemmexp.load("outputs/results").to_pylist()
    assert guest["provider_version"] == f"{python.parents[1]} None"
    for row, baseline, options in ((here, baseline_here, {}), (guest, baseline_there, {"python": str(python)})):
        assert json.loads(row["provider_options"]) == json.loads(baseline["provider_options"]) == options
        assert (row["status"], baseline["speedup"], len(row["samples_us"])) == ("ok", 1, len(baseline["samples_us"]))
    assert guest["format_max_abs"] == here["format_max_abs"] and "operands" not in str(guest["warnings"])
    assert any(str(python) in argument for argument in shlex.split(guest["command"]))


def test_an_environment_without_torch_is_refused(tmp_path, monkeypatch, capsys):
    python, _ = environment(tmp_path / "bare")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert main(["provider=[torch]", f"provider.torch.python={python}"]) == 2
    assert "No module named 'torch'" in capsys.readouterr().err and not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(("fingerprint", "warns"), [((3.0001, 100.0), False), ((-80.0, 100.0), True)])
def test_other_operands_get_a_warning(fingerprint, warns):
    here = Outcome(provider="a", status="ok", fingerprint=(3.0, 100.0))
    there = Outcome(provider="b", status="ok", fingerprint=fingerprint, python="python")
    assert [bool(each.warnings) for each in _with_operands_compared([here, there])] == [False, warns]


@pytest.mark.parametrize("command", [[], ["plan"], ["plan", "--format", "json"]])
def test_an_option_that_a_provider_does_not_take_is_refused(lab, command):
    assert lab.main(*command, *lab.providers(p={}), "+provider.p.dose=raises") == 2
    assert "provider.p: unknown option 'dose'; did you mean 'does'?" in lab.err
    assert not lab.out and not (lab.folder / "outputs").exists()


def test_so_is_one_that_a_file_sweeps(lab):
    assert lab.main("plan", *lab.providers(p={"_sweep_": {"tile": [1, 2]}})) == 2
    assert "unknown option 'tile'" in lab.err
