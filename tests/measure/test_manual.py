"""The manual's examples of the kernel library and of a provider, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

import gemmexp

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def blocks(page):
    return dict(examples(page))


def test_the_kernel_library():
    first, packed = (code for language, code in examples("kernels.md") if language == "python")
    exec(first, names := {})
    exact = names["x"].float() @ names["w"].float().T
    assert (names["y"] - exact).norm() < 0.05 * exact.norm()
    assert names["experts"].weight.grad.flatten(1).any(1).tolist() == [True, False, True]
    exec(packed, names := {})
    exact = names["x"] @ names["same"].dequantize().T
    assert (names["y"] - exact).norm() < 0.01 * exact.norm()


def test_your_own_kernel(tmp_path, monkeypatch, device):
    triton = pytest.importorskip("triton")
    if device.type == "cpu" and (not triton.knobs.runtime.interpret or triton.__version__.startswith("3.6")):
        pytest.skip("needs an interpreter that can loop to a run-time bound")
    example = blocks("providers.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my/provider").mkdir(parents=True)
    (tmp_path / "my/my_kernel.py").write_text(example["python"])
    (tmp_path / "my/provider/mine.yaml").write_text(example["yaml"])
    small = ("m=40", "shapes=[small:96:128]", f"device={device.type}", "timing.min_samples=1", "timing.max_samples=1")
    rows = [
        row for row in gemmexp.run(*shlex.split(example["sh"])[3:], *small).to_pylist() if row["provider"] == "mine"
    ]
    assert [(row["provider_options"], row["status"]) for row in rows] == [('{"tile":64}', "ok"), ('{"tile":128}', "ok")]
