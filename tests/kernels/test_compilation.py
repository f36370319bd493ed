"""Every GPU kernel compiles with no GPU, without spills and within the shared memory of its GPU.

The compilers' reports are cached under a hash of all that went into them, so only what has changed is compiled again.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gemmexp_kernels import disk_cache
from gemmexp_kernels.backends import hopper
from gemmexp_kernels.backends.hopper.config import SHARED_LIMIT_BYTES, KernelConfig
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.spec import (
    FOLDED,
    FOR_8_BITS,
    SPARSE,
    Accumulate,
    Activate,
    ActivationGradient,
    GemmSpec,
    Linear,
    Source,
)

pytest.importorskip("cuda.bindings.nvrtc")
from gemmexp_kernels.backends.hopper import compiler
from gemmexp_kernels.backends.hopper.quantizer import Quantizer

KERNELS = Path(__file__).parents[2] / "kernels"
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
BF16, ROWS, TENSOR, INT8 = (NAMED[name] for name in ("bf16", "e4m3/1x128/fp32", "e4m3/tensor/fp32", "int8/row/fp32"))
INT4, NVFP4, SQUARES = NAMED["int4/row/fp32"], NAMED["e2m1/1x16/e4m3"], NAMED["e4m3/128x128/fp32"]
CLAMPED, RELU2 = (True, 1.702, 0.0, True, 7.0, 1.0), (False, 1.0, 0.0, False, 0.0, 0.0)
PACKED_PAIRS = [("bf16", w) for w in ("int8/1x128/bf16/asym", "e4m3/row/fp32", "e4m3/128x128/fp32", "e2m1/1x16/e4m3")]
PACKED_PAIRS += [("e4m3/row/fp32", "e2m1/1x32/e8m0"), ("fp16", "e2m1/1x32/e8m0")]
PACKED_PAIRS += [("bf16", "int4/1x32/bf16"), ("bf16", "int4/1x128/bf16"), ("fp16", "int4/1x64/fp16/asym")]


def kernels(*specs):
    return list(dict.fromkeys(config.kernel for spec in specs for config in hopper.candidates(spec)))


def sparse_spec(schedule, a_t, b_t):
    """The two types differ in one word of two instructions."""
    element = "bf16" if a_t and not b_t else "fp16"
    return GemmSpec(schedule, NAMED[element], NAMED[element], element, a_transposed=a_t, b_transposed=b_t)


def wgrad_spec(format, out, ragged=False):
    layout = dict.fromkeys(("a_transposed", "b_transposed"), format.bits == 16)
    epilogue = Accumulate() if out == "fp32" or ragged else Linear()
    return GemmSpec("k_grouped", format, format, out, epilogue, ragged=ragged, **layout)


# A bias only adds to the registers needed. NVFP4 runs on the bf16 kernels, with row scales.
CONFIGS = {
    "block": kernels(GemmSpec("dense", ROWS, SQUARES, "bf16", Linear("bf16"))),
    "quantizing": kernels(
        *(GemmSpec("dense", ROWS, SQUARES, "bf16", Linear("bf16"), source=Source("bf16", m, False)) for m in (4, 16))
    ),
    "tensor": kernels(GemmSpec("dense", TENSOR, TENSOR, "fp16", Linear("fp16"))),
    "int8": kernels(GemmSpec("dense", INT8, INT8, "bf16", Linear("fp32"))),
    "int4": kernels(GemmSpec("dense", INT4, INT4, "bf16", Linear("bf16"))),
    "bf16": kernels(GemmSpec("dense", NVFP4, NVFP4, "bf16", Linear("bf16"))),
    "bf16_transposed": kernels(GemmSpec("dense", BF16, BF16, "fp32", b_transposed=True)),
    "sparse": kernels(*itertools.starmap(sparse_spec, itertools.product(SPARSE, (False, True), (False, True)))),
    "wgrad": kernels(*itertools.starmap(wgrad_spec, itertools.product((BF16, NVFP4, ROWS, TENSOR), ("fp32", "bf16")))),
    "ragged": kernels(wgrad_spec(ROWS, "fp32", ragged=True), wgrad_spec(BF16, "bf16", ragged=True)),
    "packed": kernels(GemmSpec("dense", BF16, NAMED["int4/1x32/fp16/asym"], "bf16", Linear("bf16"), packed=True)),
    "packed_for_8_bits": kernels(
        GemmSpec("dense", INT8, INT4, "bf16", Linear("bf16"), packed=FOR_8_BITS),
        GemmSpec("dense", TENSOR, NAMED["int4/1x128/bf16"], "bf16", Linear("bf16"), packed=FOR_8_BITS),
    ),
    "folded": kernels(GemmSpec("dense", TENSOR, NAMED["e4m3/row/fp32"], "bf16", Linear("bf16"), packed=FOLDED)),
    "experts": kernels(
        GemmSpec("m_grouped", ROWS, SQUARES, "bf16", Activate(*CLAMPED, "bf16", "e4m3", True, True), gathers=True),
        GemmSpec("m_grouped", ROWS, SQUARES, "fp16", Activate(*RELU2, "fp32", "e5m2", False, False), gathers=True),
        GemmSpec("m_grouped", BF16, BF16, "bf16", Activate(*CLAMPED, "bf16", None, False, True), gathers=True),
        GemmSpec("m_grouped", ROWS, SQUARES, "bf16", Activate(*CLAMPED, "bf16", "e4m3", False, True)),
        GemmSpec("m_grouped", BF16, BF16, "bf16", Activate(*CLAMPED, "bf16", None, False, True), b_transposed=True),
        GemmSpec("m_grouped", ROWS, SQUARES, "bf16", ActivationGradient(*CLAMPED, "fp32")),
        GemmSpec("m_grouped", BF16, BF16, "bf16", ActivationGradient(*CLAMPED, "bf16"), b_transposed=True),
    ),
    "quantizers": [Quantizer("bf16", ROWS), Quantizer("fp16", NAMED["e5m2/128x128/pow2"])],
    "packed_formats": [
        kernel
        for x, w in PACKED_PAIRS
        for kernel in kernels(GemmSpec("dense", NAMED[x], NAMED[w], "bf16", Linear("bf16"), packed=True))
        if kernel.tiling.name in ("128x32_swapped_splitk2_2ctas", "256x128_swapped")
    ],
}


@pytest.mark.parametrize("config", list(itertools.chain(*CONFIGS.values())), ids=lambda config: config.name)
def test_hopper(config):
    entry = f"{compiler.cache_entry(config)}.log"
    log = disk_cache.fetch(entry, lambda: compiler.compile_kernel(config).log.encode()).decode()
    assert re.findall(r"(\d+) bytes (?:spill|stack frame)", log) == ["0"] * 3
    assert "serialized" not in log and "ignored" not in log
    if isinstance(config, KernelConfig):
        assert config.shared["shared_bytes"] * config.tiling.ctas_per_sm <= SHARED_LIMIT_BYTES


def test_every_family_has_kernels():
    assert all(CONFIGS.values())


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_triton(arch):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(KERNELS)}
    command = [sys.executable, Path(__file__).with_name("offline.py"), str(arch)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    assert [each for each in built if each["shared_bytes"] > SHARED_KIB[arch] * 1024] == []
    # A sigmoid may be approximate. test_moe_kernels.py checks that those kernels still quantize exactly.
    assert [each for each in built if each["approximates"] and "activation" not in each["function"]] == []
    assert [each for each in built if each["shares_codes"]] == []
    if arch == 90:
        source = "".join(file.read_text() for file in KERNELS.rglob("*.py"))
        assert {each["function"] for each in built} == set(re.findall(r"^def (gemmexp_\w+)", source, re.MULTILINE))
        gemms = [each for each in built if each["function"] in ("gemmexp_gemm", "gemmexp_grouped_wgrad")]
        assert len({each["name"] for each in gemms}) == len(gemms)
        assert [each for each in built if each["spilled_bytes"]] == []
