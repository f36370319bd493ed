"""No kernel writes outside its outputs, or lets what lies beside its inputs into a result."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemmexp_kernels import (
    DelayedScaling,
    Experts,
    GroupedLinear,
    Packed,
    Recipe,
    gemm,
    grouped_gemm,
    grouped_wgrad,
    prepack,
    quantize,
    quantize_dual,
    quantize_grouped,
    sparse,
)
from gemmexp_kernels.matmul import plan, select
from gemmexp_kernels.quantizing_gemm import in_one_launch

NAN, MARK, BAND_BYTES = 0xFF, 0x3C, 4096
"""All bits set are a NaN in every float type; the mark is an ordinary number, which an addition would change."""
SPLITS = [127, 0, 129, 44]
ON_HOPPER = [pytest.param("hopper-cuda", marks=pytest.mark.gpu)]


class Guards(TorchDispatchMode):
    """Every tensor that is allocated inside has a band before and after it."""

    def __init__(self):
        super().__init__()
        self._guarded = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" not in function.__name__ or result.is_meta or not result.numel():
            return result
        length = result.untyped_storage().nbytes() + 2 * BAND_BYTES
        store = torch.full((length + -length % 8,), MARK, dtype=torch.uint8, device=result.device)
        self._guarded += [store[:BAND_BYTES], store[length - BAND_BYTES :]]
        moved = torch.empty(0, dtype=result.dtype, device=result.device)
        return moved.set_(store.untyped_storage(), BAND_BYTES // result.itemsize, result.shape, result.stride())

    def intact(self):
        return bool(self._guarded) and all((band == MARK).all() for band in self._guarded)


def window(tensor, fill):
    """A copy, with aligned rows, inside a larger tensor; and the bytes of that which lie on every side of the copy."""
    side = 128 // tensor.itemsize
    *outer, columns = tensor.shape
    margins = (*[1] * (len(outer) - 1), 17)[: len(outer)]
    shape = (*(size + 2 * margin for size, margin in zip(outer, margins, strict=True)), (columns // side + 3) * 128)
    store = torch.full(shape, fill, dtype=torch.uint8, device=tensor.device)
    rows = tuple(slice(margin, -margin) for margin in margins)
    outside = torch.ones_like(store, dtype=torch.bool)
    outside[(*rows, slice(128, 128 + columns * tensor.itemsize))] = False
    return store.view(tensor.dtype)[(*rows, slice(side, side + columns))].copy_(tensor), lambda: store[outside]


def among_nans(operand):
    if isinstance(operand, torch.Tensor):
        return window(operand, NAN)[0]
    if isinstance(operand, Packed):
        return dataclasses.replace(operand, codes=among_nans(operand.codes.view(1, -1)).view(operand.codes.shape))
    scales = operand.scales
    if scales is not None:
        scales = among_nans(scales.mT).mT if scales.stride(-2) == 1 else among_nans(scales)
    return dataclasses.replace(operand, codes=among_nans(operand.codes), scales=scales)


def check(target, assert_near, call, inputs, like, every_config=False, limit=6e-3):
    """`call(*inputs, out=...)` fills or adds to a tensor like `like`."""
    exact, guarded = like.clone(), [among_nans(each) for each in inputs]
    call(*inputs, out=exact, backend="reference")
    configs = [None]
    for config in configs:
        out, outside = window(like, MARK)
        with Guards() as guards, plan.recording() as plans:
            call(*guarded, out=out, backend=target.backend, config=config)
            torch.empty(1)
        assert (outside() == MARK).all() and guards.intact(), plans[0].id
        assert_near(out.flatten(0, -2), exact.flatten(0, -2), limit)
        if every_config and config is None:
            ranked = select.ranked(plans[0].spec, plans[0].problem, target.device, target.backend)
            configs += [choice.config.id for choice in ranked]


def check_forward(target, assert_near, name, n, k, dtype, every_config=False, **packing):
    recipe, draw = Recipe.named(name), target.draw
    target.require(recipe.x)
    x = quantize(draw("x", 300, k), recipe.x, backend="reference")
    w, bias = quantize(draw("w", 4, n, k), recipe.w, backend="reference"), among_nans(draw("bias", 1, 4 * n)[0])
    w = prepack(w, recipe.x, **packing) if target.backend == "hopper" and recipe.dy is None else w

    def dense(x, w, **options):
        return gemm(x, w, bias=bias[:n], **options)

    def grouped(x, w, **options):
        return grouped_gemm(x, w, SPLITS, bias=bias.view(4, n), **options)

    like = torch.zeros(300, n, dtype=dtype, device=target.device)
    for call, inputs in ((dense, (x[:5], w[0])), (dense, (x[:141], w[3])), (grouped, (x, w))):
        check(target, assert_near, call, inputs, like[: inputs[0].shape[0]], every_config)


def check_wgrad(target, assert_near, name, k, dtype, accumulate, every_config=False):
    format = Recipe.named(name).x
    target.require(format)
    inputs = [
        quantize_grouped(target.draw(name, 300, columns), format, SPLITS, backend="reference")[1]
        for name, columns in (("dy", 37), ("x", k))
    ]

    def call(dy, x, out, **options):
        grouped_wgrad(dy, x, SPLITS, out, accumulate=accumulate, **options)

    like = torch.ones(4, 37, k, dtype=dtype, device=target.device)
    check(target, assert_near, call, inputs, like, every_config)


@pytest.mark.parametrize(
    "name", ["bf16", "fp8_block", "fp8_rowwise", "nvfp4", "s4s4", "w4a16_asym", "w4afp8", "mxfp4afp8"]
)
def test_dense_and_grouped(target, assert_near, name):
    check_forward(target, assert_near, name, 43, 118, torch.bfloat16)


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
def test_folded_scales(target, assert_near):
    check_forward(target, assert_near, "w4afp8", 203, 1190, torch.bfloat16, fold_scales=True)


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
@pytest.mark.parametrize("m", [3, 13])
def test_tokens_that_the_gemm_quantizes(target, assert_near, m):
    recipe, x = Recipe.named("fp8_block"), target.draw("x", m, 1152)
    w = quantize(target.draw("w", 200, 1152), recipe.w)
    with Guards() as guards:
        y = in_one_launch(among_nans(x.view(1, -1)).view(x.shape), recipe.x, among_nans(w), None, x.dtype)
    assert guards.intact()
    assert_near(y, quantize(x, recipe.x).dequantize() @ w.dequantize().T)


@pytest.mark.parametrize(("k", "dtype"), [(99, torch.float32), (100, torch.bfloat16)])
@pytest.mark.parametrize("name", ["bf16", "fp8_block", "fp8_tensor", "mxfp8"])
def test_weight_gradient(target, assert_near, name, k, dtype):
    check_wgrad(target, assert_near, name, k, dtype, accumulate=k == 99)


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
@pytest.mark.parametrize("n", [203, 200])
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_block", torch.bfloat16), ("bf16", torch.float32), ("s8s4", torch.bfloat16)]
)
def test_every_config_of_hopper(target, assert_near, name, dtype, n):
    check_forward(target, assert_near, name, n, 1190, dtype, every_config=True)


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["bf16", "fp8_block"])
def test_every_config_of_hoppers_weight_gradient(target, assert_near, name, dtype):
    for k, accumulate in itertools.product((1, 96, 99, 290), (False, True)):
        check_wgrad(target, assert_near, name, k, dtype, accumulate, every_config=True)


@pytest.mark.parametrize("size", [40, 43])
def test_sparse(target, assert_near, size):
    topology = sparse.Topology.from_mask(torch.tensor([[1, 0], [0, 0], [1, 1]], device=target.device).bool())
    s = sparse.Matrix.from_dense(target.draw("s", 384, 256), topology)
    a, b, every = target.draw("a", 384, size), target.draw("b", 256, size), target.backend == "hopper"

    def sdd(a, b, out, **options):
        out.copy_(sparse.sdd(a, b.T, topology, **options).data)

    check(target, assert_near, sdd, (a, b), s.data, every)
    check(target, assert_near, lambda b, **options: sparse.dsd(s, b, **options), (b,), a, every)
    check(target, assert_near, lambda a, **options: sparse.dds(a.T, s, **options), (a,), b.T.contiguous(), every)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "fp8_rowwise", "mxfp8", "nvfp4", "s4s4"])
def test_quantizers(target, assert_same, name):
    recipe, backend = Recipe.named(name), target.backend
    target.require(recipe.x)
    x, w = target.draw("x", 146, 134), target.draw("w", 2, 38, 134)

    def results(x, w):
        made = [quantize(x, recipe.x, backend=backend), *quantize_dual(w, recipe.w, backend=backend)]
        made.append(quantize_grouped(x, recipe.x, [129, 0, 17], columnwise=bool(recipe.dy), backend=backend)[0])
        if recipe.x.scheme == "tensor":
            made += DelayedScaling(recipe.x, amax_history=3, backend=backend, device=x.device)(x, dual=True)
        return made

    guarded = among_nans(x), among_nans(w)
    with Guards() as guards:
        actual = results(*guarded)
    assert guards.intact()
    for pair in zip(actual, results(x, w), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
def test_hoppers_own_quantizer(target, assert_same):
    recipe, x, w = Recipe.named("fp8_block"), target.draw("x", 146, 144), target.draw("w", 2, 48, 144)

    def results(x, w, backend):
        return *quantize_dual(w, recipe.w, backend=backend), quantize_grouped(
            x, recipe.x, [129, 0, 17], backend=backend
        )[0]

    guarded = among_nans(x), among_nans(w)
    with Guards() as guards:
        actual = results(*guarded, "hopper")
    assert guards.intact()
    for pair in zip(actual, results(x, w, "triton"), strict=True):
        assert_same(*pair)


def test_routing_and_a_layers_step(target):
    backend, x = target.backend, target.draw("x", 37, 40)
    ids, guarded = torch.arange(74, device=x.device).view(37, 2) % 3, among_nans(x).requires_grad_()
    layer = GroupedLinear(2, 40, 24, recipe="bf16", bias=True, backend=backend, device=x.device, dtype=x.dtype)
    with Guards() as guards:
        routes = sparse.route(ids, 3, backend=backend)
        sparse.topology(routes, 128, backend=backend)
        gathered = sparse.padded_gather(guarded.detach(), routes, backend=backend)
        twice = sparse.padded_scatter(gathered, routes, backend=backend)
        layer(guarded, [30, 7]).sum().backward()
    assert guards.intact() and torch.equal(twice, 2 * x)
    assert all(each.grad.isfinite().all() for each in (guarded, layer.weight, layer.bias))


@pytest.mark.parametrize("target", ON_HOPPER, indirect=True)
@pytest.mark.parametrize(("name", "width"), [("bf16", 64), ("bf16", 192), ("fp8_block", 128)])
def test_the_fused_experts(target, monkeypatch, name, width):
    monkeypatch.setattr("gemmexp_kernels.moe.fused.LEAST_ROWS", {16: 0, 8: 0})
    x = among_nans(target.draw("x", 1, 211 * 80)).view(211, 80).requires_grad_()
    ids, weights = torch.arange(422, device=x.device).view(211, 2) % 3, torch.ones(211, 2, device=x.device)
    layer = Experts(3, 80, width, recipe=name, bias=True, device=x.device, dtype=x.dtype)
    with Guards() as guards:
        (y := layer(x, ids, weights)).sum().backward()
    assert guards.intact() and all(each.isfinite().all() for each in (y, x.grad, layer.gate_up_proj.grad))


def test_the_bands_notice_a_stray_write():
    with Guards() as guards:
        tensor = torch.empty(3)
    tensor.as_strided((4,), (1,)).zero_()
    inside, outside = window(torch.ones(2, 3), MARK)
    inside.as_strided((2, 4), inside.stride()).add_(1)
    assert not guards.intact() and not (outside() == MARK).all()
