"""A user's own module, in real workers: edited between a run and its resume, chatty, or careless with global state."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import gemmexp
from gemmexp.cli import main

KERNEL = """
import gemmexp


class Mine(gemmexp.Provider):
    def gemm_matmul(self, case, inputs):
        print("x" * CHATTER)
        return lambda: (inputs.x.dequantize() @ inputs.w.dequantize().T).to(inputs.out_dtype)


CHATTER = 0
"""
RUN = ("--config-dir", "my", "device=cpu", "shapes=w:128:128", "timing.min_samples=2", "timing.max_samples=2")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my/provider").mkdir(parents=True)
    (tmp_path / "my/provider/mine.yaml").write_text("_target_: edited_kernel.Mine")
    (tmp_path / "edited_kernel.py").write_text(KERNEL)
    return tmp_path / "edited_kernel.py"


def _in_a_process(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "gemmexp", *arguments]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def test_a_resume_finds_the_module_from_any_folder_and_says_that_it_was_edited(kernel, tmp_path, monkeypatch, capsys):
    assert main([*RUN, "provider=mine", "m=[8,16]"]) == 0
    assert "several versions" not in capsys.readouterr().out
    (journal,) = tmp_path.glob("outputs/runs/*/journal.jsonl")
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    kernel.write_text(KERNEL + "TILE = 64")
    monkeypatch.chdir(tmp_path / "outputs")
    assert main(["resume=last", "output_dir=."]) == 0
    assert "several versions of mine" in capsys.readouterr().out
    assert gemmexp.load(".")["status"].to_pylist() == ["ok"] * 4


def test_autocast_turned_on_at_import_does_not_reach_the_reference(kernel):
    kernel.write_text(KERNEL + "import torch; torch.set_autocast_enabled('cpu', True)")
    table = gemmexp.run(*RUN, "-m", "provider=reference,mine,[reference,mine]", "m=16", "baseline=false")
    before, _, after, _ = table["kernel_rel_l2"].to_pylist()
    assert before == after


def test_printing_on_a_full_disk_fails_no_provider(kernel):
    kernel.write_text(KERNEL + "CHATTER = 2**21")
    limit = (2**20, 2**20)
    options = {"stdout": subprocess.DEVNULL, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)}
    done = _in_a_process(*RUN, "provider=mine", "m=8", **options)
    assert (done.returncode, gemmexp.load()["status"].to_pylist()) == (0, ["ok"] * 2), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_the_table_is_one_line(kernel):
    with Path("/dev/full").open("w") as full:
        done = _in_a_process("plan", "--format", "json", stdout=full)
    assert (done.returncode, done.stderr) == (1, "gemmexp: cannot write the output: No space left on device\n")


def test_a_module_named_like_one_of_pythons_is_told_so(kernel, tmp_path):
    kernel.rename("my/select.py")
    (tmp_path / "my/provider/mine.yaml").write_text("_target_: select.Mine")
    assert "rename yours" in gemmexp.run(*RUN, "provider=mine", "m=8")["reason"][0].as_py()


def test_a_second_config_folder_is_refused(kernel, capsys):
    assert main(["--config-dir", ".", *RUN]) == 2
    assert "--config-dir takes one folder" in capsys.readouterr().err
