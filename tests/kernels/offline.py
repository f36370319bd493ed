"""`python offline.py ARCH` calls the Triton launchers with no GPU, and compiles what they would launch."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import gemmexp_kernels as library
from gemmexp_kernels import backends, column_sums, sparse
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.moe import portable, reference
from gemmexp_kernels.moe.activation import ACTIVATIONS
from gemmexp_kernels.quantized import allocate


@dataclass(frozen=True)
class Built:
    function: str
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    approximates: bool
    shares_codes: bool


class _Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        # Triton keeps its compiled kernels by device.
        return self.arch

    def get_current_stream(self, device):
        return 0


def _shares_codes(ptx):
    """Whether FP8 pairs are both packed into a word and used otherwise, which ptxas 12.8 compiles wrongly."""
    pairs, uses = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.\w+\s+(%\w+)", ptx)), Counter(re.findall(r"%\w+", ptx))
    words = re.findall(r"mov\.b32\s+%\w+, \{(%\w+), (%\w+)\}", ptx)
    return any(set(word) <= pairs and max(uses[pair] for pair in word) > 2 for word in words)


def _resources(function, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    approximates = bool(re.search(r"\.ftz|div\.(full|approx)", kernel.asm["ptx"]))
    shares_codes = _shares_codes(kernel.asm["ptx"])
    return Built(function, kernel.name, registers, stack, kernel.metadata.shared, approximates, shares_codes)


@contextlib.contextmanager
def compiling_triton(arch):
    """Yields the list of the kernels that were built."""
    built, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        built.append(_resources(self.__name__, run(self, *args, grid=grid, warmup=True, **options)))

    triton.runtime.driver.set_active(_Driver(arch))
    with mock.patch.object(JITFunction, "run", compile_only):
        yield built


def launch_everything(arch):
    """Each kernel in each form that changes its code, on aligned tensors."""
    x, w = torch.zeros(256, 1024, dtype=torch.bfloat16), torch.zeros(2, 512, 1024, dtype=torch.bfloat16)
    in_triton, splits = {"backend": "triton"}, [100, 156]
    names = [("bf16",) * 2, ("int8/row/fp32",) * 2, ("int4/row/fp32",) * 2]
    if arch >= 89:
        names += [("e4m3/1x128/fp32", "e4m3/128x128/pow2")]
    if arch == 90:
        names += [("e4m3/tensor/fp32", "e5m2/tensor/fp32"), ("e4m3/row/fp32",) * 2, ("e4m3/1x32/e8m0",) * 2]
        names += [("e2m1/1x16/e4m3", "e2m1/16x16/e4m3")]
        library.quantize(x, NAMED["e2m1/1x16/e4m3"], hadamard=True, seed=1, **in_triton)
        for dual in (False, True):
            library.quantize_scaled(x, NAMED["e4m3/tensor/fp32"], torch.ones(1), torch.ones(1), dual=dual, **in_triton)
            library.DelayedScaling(NAMED["e4m3/tensor/fp32"], **in_triton)(x, dual)
            grouped = library.DelayedScaling(NAMED["e4m3/tensor/fp32"], groups=2, **in_triton)
            grouped(x, dual, splits), grouped(w, dual)
        library.quantize_grouped(x.float(), NAMED["e4m3/tensor/fp32"], splits, **in_triton)
        for name in ("e4m3/tensor/fp32", "e4m3/128x128/fp32"):
            library.quantize_dual(w.float(), NAMED[name], **in_triton)
        for seed in (None, 1):
            library.quantize_grouped(x, NAMED["e2m1/1x16/e4m3"], splits, hadamard=True, seed=seed, **in_triton)
    for x_name, w_name in names:
        x_q, (w_q, _) = (
            library.quantize(x, NAMED[x_name], **in_triton),
            library.quantize_dual(w, NAMED[w_name], **in_triton),
        )
        library.grouped_gemm(x_q, w_q, splits, bias=w[:, :, 0], **in_triton)
        if arch == 90:
            library.gemm(x_q[:8], w_q[0], **in_triton)
        if x_q.format.scheme != "integer":
            _, columnwise = library.quantize_grouped(x, x_q.format, splits, **in_triton)
            library.grouped_wgrad(columnwise, columnwise, splits, torch.zeros(2, 1024, 1024), **in_triton)
    column_sums.column_sums(x, splits)
    pairs = [("bf16", "int4/1x128/bf16/asym")]
    if arch == 90:
        pairs += [("e4m3/row/fp32", "e2m1/1x32/e8m0"), ("fp16", "int8/row/fp16")]
    for x_name, w_name in pairs:
        x_q, w_q = library.quantize(x, NAMED[x_name], **in_triton), library.quantize(w[0], NAMED[w_name], **in_triton)
        library.gemm(x_q, w_q, **in_triton)


def launch_sparse(arch):
    """To be called where Triton only compiles, so no result is used as an index on the host."""
    in_triton, x = {"backend": "triton"}, torch.zeros(256, 256, dtype=torch.float16)
    s = sparse.sdd(x, x.T, sparse.Topology.from_mask(torch.eye(2, dtype=torch.bool)), **in_triton)
    sparse.dsd(s, x, **in_triton)
    sparse.dsd(s.T, x, **in_triton)
    if arch == 90:
        sparse.dds(x, s, **in_triton)
        routes, weights = sparse.route(torch.zeros(256, 2, dtype=torch.int64), 64, **in_triton), torch.ones(256, 2)
        sparse.topology(routes, 256, **in_triton)
        sparse.padded_scatter(sparse.padded_gather(x, routes, **in_triton), routes, weights, **in_triton)


def launch_moe(arch):
    ids, weights, x = torch.zeros(16, 8, dtype=torch.int64), torch.ones(16, 8), torch.zeros(16, 2048).bfloat16()
    routing, fp8, swiglu = reference.route(ids, 128), NAMED["e4m3/1x128/fp32"], ACTIVATIONS["swiglu"]
    rows, pre, a = (x.new_zeros(128, width) for width in (2048, 512, 256))
    for tokens in (16, 512, 1024) if arch == 90 else (16,):
        portable.route(ids.new_zeros(tokens, 8), 128)
    portable.gather(x, routing, rows)
    portable.activate(pre, routing, swiglu, a)
    portable.combine(rows, routing, weights)
    if arch == 90:
        portable.gather(x, routing, allocate(rows.shape, fp8, x.device))
        portable.activate(pre, routing, swiglu, allocate(a.shape, fp8, x.device))
        portable.gather_columnwise(x, routing, allocate((2, 2048, 128), fp8, x.device))
        for activation in (ACTIVATIONS["geglu"], replace(ACTIVATIONS["swiglu_clamped"], interleaved=True)):
            portable.activation_gradient(pre, a, weights, routing, activation, pre, a)


if __name__ == "__main__":
    arch = int(sys.argv[1])
    backends.why_not = lambda *_: None
    backends.capability = lambda _: divmod(arch, 10)
    with compiling_triton(arch) as built:
        launch_everything(arch)
        launch_sparse(arch)
        launch_moe(arch)
    print(json.dumps([asdict(each) for each in built]))
