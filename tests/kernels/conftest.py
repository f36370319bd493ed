"""The same tests run on every backend: with no GPU, Triton's kernels run in its interpreter."""

import functools
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gemmexp.measure.distance import distance
from gemmexp.ops.data import PROBE, Source
from gemmexp_kernels import backends
from gemmexp_kernels.backends.hopper.cost_model import Gpu
from gemmexp_kernels.matmul import plan
from gemmexp_kernels.quantizers.api import implementation

_TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def _convert_float(values, source, destination, rounding=None):
    source, destination = _TORCH_TYPES[source.name], _TORCH_TYPES[destination.name]
    wide = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(source).float()
    if destination.itemsize == 1:
        wide = wide.clamp(-torch.finfo(destination).max, torch.finfo(destination).max)
    return wide.to(destination).view(torch.uint8).numpy().view(f"u{destination.itemsize}").reshape(np.shape(values))


@pytest.fixture(scope="session")
def interpreter():
    """Corrects the interpreter's narrow casts and bf16 products, which are silently wrong, its masks and `range`."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, the kernels run there")
    module, tl = pytest.importorskip("triton.runtime.interpreter"), pytest.importorskip("triton.language")
    dot, patch_tensor = module.InterpreterBuilder.create_dot, module._patch_lang_tensor

    def widened(builder, operand):
        narrow = operand.dtype.is_floating() and operand.dtype.primitive_bitwidth < 32
        return builder.create_fp_to_fp(operand, tl.float32, None) if narrow else operand

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def reduce(self, operands):
        # The interpreter calls any other function once for each element.
        if self.combine_fn.fn.__name__ == "larger":
            return self.min_max(operands[0], val_reduce_op=np.max, idx_reduce_op=None)
        if self.combine_fn.fn.__name__ == "_xor_combine":
            flipped = np.bitwise_xor.reduce(operands[0].handle.data, self.axis, keepdims=self.keep_dims)
            return self.to_tensor(flipped, operands[0].dtype)
        return apply_reduction(self, operands)

    def binary_op(builder, *arguments):
        # A comparison keeps its operands' type, so a scalar one would be broadcast to a mask of integers.
        result = apply_binary(builder, *arguments)
        return module.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    apply_binary = module.InterpreterBuilder.binary_op
    apply_reduction = module.ReduceOps.apply_impl
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(module, "_convert_float", _convert_float)
        patch.setattr(module.InterpreterBuilder, "binary_op", binary_op)
        patch.setattr(module.ReduceOps, "apply_impl", reduce)
        patch.setattr(module, "_patch_lang_tensor", patch_with_index)
        patch.setattr(
            module.InterpreterBuilder, "create_dot", lambda b, x, y, *rest: dot(b, widened(b, x), widened(b, y), *rest)
        )
        _skip_needless_work(module, patch)
        yield


def _skip_needless_work(module, patch):
    """Together these are over half of the interpreter's time."""
    launch, patched = module.GridExecutor.__call__, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def call(function, *arguments, **options):
        # It would patch triton.language again in every call of a device function.
        if (home := function.fn.__module__) not in patched:
            patched.add(home)
            module._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    patch.setattr(module.GridExecutor, "__call__", launch_afresh)
    patch.setattr(module.InterpretedFunction, "__call__", call)
    # It computes each integer result again in 64 bits, for an assertion that it makes only under `debug`.
    builder = module.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device

    def draw(self, name, *shape, dtype=torch.bfloat16, seed=0):
        return Source(PROBE, seed, dtype, self.device).draw(name, *shape)

    def require(self, format):
        if reason := backends.why_not(self.backend, self.device, format):
            pytest.skip(reason)


@pytest.fixture(
    params=[
        "reference-cpu",
        "triton-cpu",
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
        pytest.param("hopper-cuda", marks=pytest.mark.gpu),
    ]
)
def target(request):
    backend, kind = request.param.split("-")
    if request.param == "triton-cpu":
        request.getfixturevalue("interpreter")
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    if backend == "hopper" and backends.capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    return Target(backend, device)


@pytest.fixture
def assert_near():
    """Within the rounding of a 16-bit result, overall and in every tile."""

    def check(actual, exact, limit=4e-3):
        assert actual.shape == exact.shape
        errors = distance(actual.detach(), exact.float())
        assert errors.rel_l2 <= limit and errors.worst_tile <= 3 * limit, errors

    return check


@pytest.fixture
def assert_same():
    """Two Quantized, bit for bit."""

    def check(actual, expected):
        assert actual.format == expected.format
        assert torch.equal(actual.codes.cpu().view(torch.uint8), expected.codes.cpu().view(torch.uint8))
        assert torch.equal(actual.scales.cpu().float(), expected.scales.cpu().float())
        assert actual.zeros is None or torch.equal(actual.zeros.cpu(), expected.zeros.cpu())
        assert actual.tensor_scale is None or torch.equal(actual.tensor_scale.cpu(), expected.tensor_scale.cpu())

    return check


class Launched(NamedTuple):
    kernel: object
    maps: tuple
    arguments: bytes
    ctas: int
    shared_bytes: int


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Makes the CPU pass for a GPU called "Fake GPU", with 132 SMs, whose Hopper launches are only listed."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from gemmexp_kernels.backends.hopper import binding, launch

    made = []

    class Function:
        def __init__(self, *_):
            pass

        def resident_clusters(self, shape):
            return 132 * (228 * 1024 // (shape.shared_bytes + 1024)) // shape.ctas

    def listed(kernel, maps, arguments, shape):
        return lambda: made.append(Launched(kernel.config, maps, bytes(arguments), shape.ctas, shape.shared_bytes))

    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "why_not", lambda *_: None)
    monkeypatch.setattr(backends, "usable", lambda asked, *_: ["hopper", "triton"] if asked == "auto" else [asked])
    monkeypatch.setattr(backends, "gpu_name", lambda _: "Fake GPU")
    monkeypatch.setattr(backends, "sm_count", lambda _: 132)
    monkeypatch.setattr(launch, "gpu", lambda _: Gpu(132, 3.2e6))
    monkeypatch.setattr(launch, "Function", Function)
    monkeypatch.setattr(launch, "load", functools.cache(launch.Kernel))
    monkeypatch.setattr(binding, "bound", listed)
    plan.forget()
    yield made
    plan.forget()
    implementation.cache_clear()
