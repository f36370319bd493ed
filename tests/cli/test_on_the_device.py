"""Device faults, the profiler and awkward operands, with real workers: on the CPU, and on a GPU if there is one."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemmexp
from gemmexp.results.schema import FAILURES
from gemmexp_kernels import Format, quantize
from gemmexp_kernels.formats import RECIPES

FAULTY = """
import time
import types

import numpy
import torch

import gemmexp

FAR = 2**44


class Strays(gemmexp.Provider):
    def gemm_matmul(self, case, inputs):
        self.near = torch.zeros(2, device=inputs.x.device)
        if not self.near.is_cuda:
            return torch.from_numpy(numpy.lib.stride_tricks.as_strided(self.near.numpy(), (2,), (FAR,))).neg_
        layout = {"shape": (2,), "strides": (FAR,), "typestr": "<f4", "data": (self.near.data_ptr(), False)}
        array = types.SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        return torch.as_tensor(array, device="cuda").neg_


class Spins(gemmexp.Provider):
    def gemm_matmul(self, case, inputs):
        return lambda: torch.cuda._sleep(2**60) if inputs.x.codes.is_cuda else time.sleep(600)
"""
BRIEF = ("timing.min_samples=3", "timing.max_samples=3")
SMALL = ("shapes=w:256:256", *BRIEF)
MANUAL = (Path(__file__).parents[2] / "docs/measurement.md").read_text()


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "timeout_s", "status", "reason"),
    [("Strays", 300, "crashed", "illegal memory access|SIGSEGV|SIGBUS"), ("Spins", 8, "timeout", "timeout_s=8")],
    ids=["illegal_access", "endless_kernel"],
)
def test_a_fault_on_the_device_costs_one_row(tmp_path, device, name, timeout_s, status, reason):
    (tmp_path / "my/provider").mkdir(parents=True)
    (tmp_path / "my/faulty.py").write_text(FAULTY)
    (tmp_path / "my/provider/bad.yaml").write_text(f"bad: {{_target_: faulty.{name}}}")
    settings = ("provider=[bad,torch]", "recipe=bf16", "m=16", f"device={device.type}", f"timeout_s={timeout_s}")
    bad, *others = gemmexp.run("--config-dir", "my", *settings, *SMALL).to_pylist()
    assert bad["status"] == status
    assert re.search(reason, bad["reason"])
    assert [row["status"] for row in others] == ["ok", "ok"]


def test_the_manuals_profiling_command(device):
    """On a CPU, the part that follows ncu's own options."""
    (line,) = re.findall(r"^ +(ncu .*)", MANUAL, re.MULTILINE)
    profiler, command = map(shlex.split, line.split(" python "))
    if device.type == "cpu":
        profiler = []
    elif not shutil.which("ncu"):
        pytest.skip("needs Nsight Compute")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [*profiler, sys.executable, *command, f"device={device.type}", *SMALL]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if "ERR_NVGPUCTRPERM" in done.stdout:
        pytest.skip("needs the right to read the GPU's counters")
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("==PROF== Profiling" in done.stdout) == bool(profiler)
    rows = gemmexp.load("last").to_pylist()
    assert [(row["status"], json.loads(row["extra"])["profiled"]) for row in rows] == [("ok", True)] * 2


def test_a_weight_whose_last_block_is_partial_gets_a_row_from_every_provider(device):
    providers = ["gemmexp", "torch", "deepgemm", "humming"]
    assert quantize(torch.ones(576, 7168), Format("e4m3", block=(128, 128))).scales.shape == (5, 56)
    settings = (f"provider=[{','.join(providers)}]", "m=32", "shapes=w:576:7168", f"device={device.type}")
    rows = gemmexp.run(*settings, *BRIEF).to_pylist()
    assert [row["provider"] for row in rows] == [*providers, "baseline"]
    assert rows[0]["status"] == "ok"
    assert all(row["status"] == "ok" or (row["status"] not in FAILURES and row["reason"]) for row in rows)


def test_zeros_with_one_1_have_defined_errors_in_every_recipe(tmp_path, device):
    lone, recipes = torch.zeros(256, 256, dtype=torch.bfloat16), list(RECIPES)
    lone[3, 5] = 1
    pytest.importorskip("safetensors.torch").save_file({"x": lone, "w": lone.clone()}, tmp_path / "lone.safetensors")
    settings = ("data=lone.safetensors", "variant=layer", "m=16", "provider=[gemmexp]", f"device={device.type}")
    rows = gemmexp.run("-m", f"recipe={','.join(recipes)}", *settings, "baseline=false", *SMALL).to_pylist()
    assert [row["status"] for row in rows] == ["ok"] * len(recipes)
    assert all(row["kernel_rel_l2"] < 0.01 and row["format_rel_l2"] < 0.15 for row in rows)
