"""Every GPU kernel compiles with no GPU, without spills and within the shared memory of its card."""

import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.hopper.config import SHARED_LIMIT_BYTES

pytest.importorskip("cuda.bindings.nvrtc")
from gemmexp_kernels.hopper import compiler
from gemmexp_kernels.products.on_hopper import WGRAD_TILINGS, Kind, candidates, wgrad_config
from gemmexp_kernels.sparse import on_hopper as sparse

KERNELS = Path(__file__).parents[2] / "kernels"
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
BF16, ROWS, TENSOR, INT8 = (NAMED[name] for name in ("bf16", "e4m3/1x128/fp32", "e4m3/tensor/fp32", "int8/row/fp32"))
INT4 = NAMED["int4/row/fp32"]
# A bias only adds to the registers needed.
KINDS = {
    "block": Kind(ROWS, NAMED["e4m3/128x128/fp32"], bias=torch.bfloat16),
    "tensor": Kind(TENSOR, TENSOR, torch.float16, torch.float16, factors=True),
    "int8": Kind(INT8, INT8, bias=torch.float32, factors=True),
    "int4": Kind(INT8, INT4, bias=torch.bfloat16, factors=True),
    "int4_tokens": Kind(INT4, INT4, bias=torch.bfloat16, factors=True),
    "bf16": Kind(BF16, BF16, bias=torch.bfloat16, factors=True),
    "bf16_transposed": Kind(BF16, BF16, torch.float32, w_transposed=True),
}
CONFIGS = {name: candidates(kind) for name, kind in KINDS.items()} | {
    # The two types differ in one word of two instructions.
    "sparse": [
        sparse.config(schedule, torch.bfloat16 if a_t and not b_t else torch.float16, strip, a_t, b_t)
        for schedule in ("sdd", "dsd", "dds")
        for strip in (sparse.SDD_STRIPS if schedule == "sdd" else sparse.STRIPS)
        for a_t, b_t in itertools.product((False, True), repeat=2)
    ],
    "wgrad": [
        wgrad_config(format, format, out, out == torch.float32, tiling, factors)
        for format, factors in ((BF16, False), (BF16, True), (ROWS, False), (TENSOR, True))
        for tiling in WGRAD_TILINGS[format.bits]
        for out in (torch.float32, torch.bfloat16)
    ],
}


@pytest.mark.parametrize("name", CONFIGS)
def test_hopper(name):
    assert CONFIGS[name]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for config, compiled in zip(CONFIGS[name], pool.map(compiler.compile_kernel, CONFIGS[name]), strict=True):
            assert re.findall(r"(\d+) bytes (?:spill|stack frame)", compiled.log) == ["0"] * 3, config
            assert "serialized" not in compiled.log and "ignored" not in compiled.log, config
            assert config.shared["shared_bytes"] * config.tiling.ctas_per_sm <= SHARED_LIMIT_BYTES, config


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_triton(arch):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(KERNELS)}
    command = [sys.executable, Path(__file__).with_name("offline.py"), str(arch)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    assert [each for each in built if each["shared_bytes"] > SHARED_KIB[arch] * 1024 or each["approximates"]] == []
    assert [each for each in built if each["shares_codes"]] == []
    if arch == 90:
        source = "".join(file.read_text() for file in KERNELS.rglob("*.py"))
        assert {each["name"] for each in built} == set(re.findall(r"^def (gemmexp_\w+)", source, re.MULTILINE))
        assert [each for each in built if each["spilled_bytes"]] == []
