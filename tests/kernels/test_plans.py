"""A call that is like an earlier one reuses its plan, but must launch just the same. The driver is left out."""

import ctypes
import dataclasses
import sys
import weakref
from unittest.mock import MagicMock

import pytest
import torch

from gemmexp_kernels import (
    Quantized,
    Recipe,
    backends,
    gemm,
    grouped_gemm,
    grouped_wgrad,
    prepack,
    quantize,
    quantize_dual,
    quantize_grouped,
    sparse,
)
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import hopper
from gemmexp_kernels.backends.hopper.arguments import Arguments
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.formats import RECIPES as SHIPPED
from gemmexp_kernels.matmul import layer, plan
from gemmexp_kernels.quantized import DTYPES

RECIPES = ["bf16", "fp8_block", "fp8_rowwise", "s8s4"]


def operands(name, m=16, device="cpu"):
    recipe, x, w = Recipe.named(name), torch.randn(m, 512, device=device), torch.randn(256, 512, device=device)
    return quantize(x, recipe.x, backend="reference"), quantize(w, recipe.w, backend="reference")


def planned(call):
    with plan.recording() as plans:
        call()
    (only,) = plans
    return only


def moved(value):
    """Each copy of `value` in which just one tensor has another address."""
    if isinstance(value, torch.Tensor):
        yield value.clone()
    elif isinstance(value, Quantized):
        for name in ("codes", "scales", "tensor_scale"):
            yield from (dataclasses.replace(value, **{name: each}) for each in moved(getattr(value, name)))
    elif isinstance(value, dict):
        yield from (value | {name: each} for name in value for each in moved(value[name]))


def assert_follows_each_tensor(launches, call, **arguments):
    for changed in list(moved(arguments)):
        plan.forget()
        with plan.recording() as plans:
            call(**arguments)
            call(**changed)
        plan.forget()
        call(**changed)
        first, reused, new = launches[-3:]
        assert len(plans) == 1 and first != reused == new


@pytest.fixture
def steady_addresses(monkeypatch):
    """What a call makes of the same tensors always gets the same address, as it may from a caching allocator."""
    upconvert, kept = pytest.importorskip("gemmexp_kernels.backends.triton.upconvert"), {}

    def unfilled(narrow):
        format = NAMED["int8/row/fp32" if narrow.format.scheme == "integer" else "bf16"]
        read = narrow.codes.data_ptr(), isinstance(narrow.format.block, tuple) and narrow.scales.data_ptr()
        codes = kept.setdefault(read, torch.empty(narrow.shape, dtype=DTYPES[format.element]))
        return Quantized(codes, narrow.scales if format.bits == 8 else None, format)

    splits = torch.zeros(1, dtype=torch.int32)
    monkeypatch.setattr(upconvert, "upconvert", unfilled)
    monkeypatch.setattr(split_rules, "on_device", lambda *_: splits)


@pytest.mark.parametrize("m", [16, 1000])
@pytest.mark.parametrize("name", SHIPPED)
def test_a_reused_plan_launches_what_a_new_one_would(launches, steady_addresses, name, m):
    (x, w), out = operands(name, m), torch.empty(m, 256, dtype=torch.bfloat16)
    # int4 activations also take the weights that were packed for int8.
    w = prepack(w) if name == "s4s4" and m == 16 else prepack(w, x.format)
    assert_follows_each_tensor(launches, gemm, x=x, w=w, bias=torch.ones(256), out=out)
    assert_follows_each_tensor(launches, grouped_gemm, x=x, w=w[None], splits=[m], out=out)


@pytest.mark.parametrize("name", ["bf16", "fp8_block"])
def test_so_does_that_of_a_weight_gradient(launches, steady_addresses, name):
    dy, x = (quantize_grouped(torch.ones(100, 256), SHIPPED[name].x, [100], backend="reference")[1] for _ in range(2))
    assert_follows_each_tensor(launches, grouped_wgrad, dy=dy, x=x, splits=[100], out=torch.empty(1, 256, 256))


def test_scales_that_lie_by_column_are_copied_in_every_call(launches):
    x, w = operands("fp8_block")
    by_row, by_column = (dataclasses.replace(x, scales=each) for each in (torch.ones(4, 16).T, torch.ones(16, 4)))
    for tokens in (by_row, by_column) * 3:
        gemm(tokens, w)
        given = Arguments.from_buffer_copy(launches[-1].arguments).b_scales
        assert launches[-1].kernel.tiling.swapped and (given.k_stride, given.row_stride) == (16, 1)
        assert (given.first == tokens.scales.data_ptr()) == (tokens is by_row)


def test_the_prefetch_is_told_where_strided_tokens_lie(launches):
    x, w = operands("bf16", 40)
    gemm(strided := dataclasses.replace(x, codes=x.codes.repeat(1, 3)[:, 512:1024]), w)
    given = Arguments.from_buffer_copy(launches[-1].arguments)
    assert (given.x, given.x_row_bytes) == (strided.codes.data_ptr(), 3 * 512 * 2)


def test_a_scale_for_each_row_is_not_taken_for_the_tensors(launches):
    x, w = operands("fp8_tensor")
    for scales in (torch.ones(1, 1), torch.ones(16, 1)):
        gemm(dataclasses.replace(x, scales=scales), w)
    assert [Arguments.from_buffer_copy(each.arguments).b_scales.row_stride for each in launches] == [0, 1]


def test_a_launch_keeps_its_parameters_alive():
    launch, kernel, arguments = pytest.importorskip("gemmexp_kernels.backends.hopper.launch"), MagicMock(), Arguments()
    address, alive = ctypes.addressof(arguments), weakref.ref(arguments)
    call = launch.bound(kernel, (), arguments, None)
    del arguments
    call()
    assert alive() is not None and kernel.function.launch.call_args.args[1][0] == address


def test_a_plan_keeps_no_tensor_alive(launches):
    x, w = operands("fp8_block")
    seen = [weakref.ref(tensor) for tensor in (x.codes, x.scales, w.codes, w.scales, gemm(x, w))]
    del x, w
    assert launches and [each() for each in seen] == [None] * 5


@pytest.mark.parametrize(("m", "tokens"), [(128, "int4"), (129, "int8")])
def test_only_few_int4_tokens_are_upconverted_by_the_mainloop(launches, interpreter, m, tokens):
    gemm(*operands("s4s4", m))
    assert launches[0].kernel.b == tokens


def test_a_call_that_differs_is_checked_again(launches):
    x, w = operands("bf16")
    gemm(x, w, backend="hopper")
    grouped_gemm(x, w[None], [16], backend="hopper")
    shifted = Quantized(torch.zeros(16 * 512 + 1, dtype=torch.bfloat16)[1:].view(16, 512), None, x.format)
    for call, message in [
        (lambda: gemm(shifted, w, backend="hopper"), "multiple of 16 bytes"),
        (lambda: gemm(x, w, bias=torch.ones(3), backend="hopper"), "bias must be"),
        (lambda: gemm(x, quantize(w.codes, NAMED["fp16"]), backend="hopper"), "do not mix"),
        (lambda: grouped_gemm(x, w[None], [15], backend="hopper"), "must sum to the 16 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "fp8_tensor", "fp8_rowwise"])
def test_a_layers_specs_are_those_of_its_real_calls(name):
    recipe, splits, (m, n, k), dtype = Recipe.named(name), [100, 0, 60], (160, 136, 264), torch.bfloat16
    (x, x_t), (dy, dy_t) = (
        quantize_grouped(torch.ones(m, columns), format, splits) for format, columns in ((recipe.x, k), (recipe.dy, n))
    )
    w, w_t = quantize_dual(torch.ones(3, n, k), recipe.w)
    fast, bias = {"fast_accumulation": recipe.fast_accumulation}, torch.ones(3, n, dtype=dtype)
    for described, call in [
        (layer.forward(recipe, m, n, k, None, dtype, False), lambda: gemm(x, w[0], **fast)),
        (layer.forward(recipe, m, n, k, 3, dtype, True), lambda: grouped_gemm(x, w, splits, bias=bias, **fast)),
        (layer.dgrad(recipe, m, n, k, 3, dtype), lambda: grouped_gemm(dy, w_t, splits, **fast)),
        (layer.wgrad(recipe, m, n, k, 3, torch.float32), lambda: grouped_wgrad(dy_t, x_t, splits, torch.ones(3, n, k))),
    ]:
        real = planned(call)
        assert (real.spec, real.problem) == described


@pytest.mark.parametrize("margin", [1, 8, 31, 100, 131])
def test_no_launch_has_more_ctas_than_the_sms_that_are_left(launches, margin):
    for m, n, k in ((1, 576, 7168), (16, 24576, 512), (777, 2112, 512), (4096, 4096, 128)):
        x, w = (layer.unfilled(NAMED["bf16"], rows, k, device=torch.device("cpu")) for rows in (m, n))
        gemm(x, w, sm_margin=margin)
    grouped_wgrad(x, x, [4096], torch.empty(1, k, k), sm_margin=margin)
    dense = torch.empty(4096, 64, dtype=torch.float16)
    sparse.sdd(dense, dense.T, sparse.Topology.from_mask(torch.ones(32, 32, dtype=torch.bool)), sm_margin=margin)
    ctas = [each.ctas for each in launches]
    assert len(ctas) == 6 and min(ctas) > 0 and 130 - margin <= max(ctas) <= 132 - margin


def test_a_small_grid_asks_for_enough_shared_memory_to_spread_out(launches):
    """Three of these CTAs fit on an SM."""
    x = layer.unfilled(NAMED["int8/row/fp32"], 16, 1024, device=torch.device("cpu"))
    for tiles in (132, 133, 265):
        w = layer.unfilled(NAMED["int4/row/fp32"], 64 * tiles, 1024, device=x.device)
        gemm(x, w, config="hopper_64x16_swapped_3ctas")
    assert [228 * 1024 // (each.shared_bytes + 1024) for each in launches] == [1, 2, 3]


@pytest.mark.parametrize("margin", [-1, 132, 2.5, "8", None])
def test_a_margin_must_leave_an_sm(launches, margin):
    with pytest.raises(ValueError, match=r"sm_margin .* fewer than the GPU's 132"):
        gemm(*operands("bf16"), sm_margin=margin)


def test_without_nvrtc_auto_takes_triton_and_says_so_once(launches, interpreter, monkeypatch, assert_near):
    monkeypatch.delattr("cuda.bindings.nvrtc")
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    hopper.why_no_nvrtc.cache_clear()
    with pytest.warns(UserWarning, match="NVRTC cannot be loaded") as warned, plan.recording() as plans:
        for x, w in (operands("bf16"), operands("fp8_block")):
            assert_near(gemm(x, w), x.dequantize() @ w.dequantize().T)
        with pytest.raises(ValueError, match="install cuda-bindings and nvidia-cuda-nvrtc"):
            gemm(x, w, backend="hopper")
    hopper.why_no_nvrtc.cache_clear()
    assert len(warned) == 1 and not launches and [each.id[:6] for each in plans] == ["triton"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_reused_plans_follow_their_tensors(assert_near, name):
    pairs = [operands(name, device="cuda") for _ in range(3)]
    for (x, w), y in [(pair, gemm(*pair)) for pair in pairs * 2]:
        assert_near(y, x.dequantize() @ w.dequantize().T)


@pytest.mark.gpu
@pytest.mark.parametrize("margin", [1, 20, 101])
@pytest.mark.parametrize("name", RECIPES)
def test_a_margin_changes_no_result(assert_near, name, margin):
    margin = min(margin, backends.sm_count(torch.device("cuda", 0)) - 1)
    for x, w in (operands(name, m, "cuda") for m in (3, 20000)):
        assert_near(gemm(x, w, sm_margin=margin), x.dequantize() @ w.dequantize().T)
