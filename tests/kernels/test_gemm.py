import random
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import (
    DelayedScaling,
    Format,
    Quantized,
    Recipe,
    gemm,
    grouped_gemm,
    grouped_wgrad,
    quantize,
    quantize_dual,
    quantize_grouped,
)
from gemmexp_kernels.quantized import decode

FILES = sorted((Path(__file__).parents[2] / "conf" / "recipe").glob("*.yaml"))
RECIPES = {file.stem: RecipeConfig(**yaml.safe_load(file.read_text())).formats for file in FILES}
del RECIPES["checkpoint"]
DISTINCT = [name for name in RECIPES if name not in ("fp8_delayed", "fp8_sub_channel") and "a" not in name]
"""test_weight_only.py has the recipes whose names say what their activations are."""


def operands(target, name, m, n, k, groups=()):
    recipe = RECIPES[name]
    target.require(recipe.x)
    x, w = target.draw("x", m, k), target.draw("w", *groups, n, k) / 16
    return quantize(x, recipe.x, backend="reference"), quantize(w, recipe.w, backend="reference")


def exact(x, w):
    return x.dequantize().double() @ w.dequantize().double().T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", DISTINCT)
def test_odd_shapes(target, assert_near, name, seed):
    pick, on_gpu = random.Random(f"{name} {seed}"), target.device.type == "cuda"
    m = pick.choice([[1, 3, 16], [17, 48, 77], [200, 777, 3000] if on_gpu else [130]][seed])
    n = pick.choice([96, 576, 1376, 2112, 2880, 3696] if on_gpu else [96, 200])
    k = pick.choice([96, 576, 1376, 2112, 2880] if on_gpu else [96, 288])
    x, w = operands(target, name, m, n, k)
    out_dtype, fast = pick.choice([torch.bfloat16, torch.float16]), seed == 2 and x.format.scheme in ("tensor", "row")
    bias = target.draw("bias", 1, n, dtype=out_dtype)[0] * 8 if pick.random() < 0.5 else None
    options = {"bias": bias, "out_dtype": out_dtype, "fast_accumulation": fast, "backend": target.backend}
    y = gemm(x, w, **options)
    assert y.dtype == out_dtype
    assert_near(y, exact(x, w) + (0 if bias is None else bias), 8e-3 if fast else 4e-3)
    assert torch.equal(y, gemm(x, w, **options))


@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_tensor", "mxfp8", "nvfp4", "s8s8", "s8s4", "s4s4"])
def test_groups_in_the_inference_formats(target, assert_near, name):
    splits = [5, 0, 70, 1]
    (x, w), bias = operands(target, name, 76, 80, 160, groups=(4,)), target.draw("bias", 4, 80)
    expected = [exact(x[sum(splits[:g]) : sum(splits[: g + 1])], w[g]) + bias[g] for g in range(4)]
    assert_near(grouped_gemm(x, w, splits, bias=bias, backend=target.backend), torch.cat(expected))


@pytest.mark.parametrize("m", [1, 8, 16, 17])
@pytest.mark.parametrize("name", ["s8s8", "s8s4", "s4s4"])
def test_integer_products_are_exact(target, name, m):
    x, w = operands(target, name, m, 72, 544)
    sums = decode(x.codes, x.format).cpu().long() @ decode(w.codes, w.format).cpu().long().T
    expected = (sums.float() * x.scales.cpu() * w.scales.cpu().T).bfloat16()
    assert torch.equal(gemm(x, w, backend=target.backend).cpu(), expected)


@pytest.mark.parametrize("name", DISTINCT)
def test_misaligned_and_strided_operands_are_never_misread(target, assert_near, name):
    def shifted(q):
        store = torch.zeros(q.codes.numel() + 1, dtype=q.codes.dtype, device=q.device)
        return Quantized(store[1:].view(q.codes.shape).copy_(q.codes), q.scales, q.format, q.tensor_scale)

    def column_major(q):
        return Quantized(q.codes.T.contiguous().T, q.scales, q.format, q.tensor_scale)

    x, w = operands(target, name, 19, 43, 118)
    backend = "auto" if target.backend == "hopper" else target.backend
    assert_near(gemm(shifted(x), column_major(w), backend=backend), exact(x, w))


@pytest.mark.gpu
def test_precise_accumulation_is_closer_than_fast():
    x, w = (quantize(torch.rand(256, 16384, device="cuda"), Format("e4m3", "tensor")) for _ in "xw")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the narrow accumulator is Hopper's")
    for backend in ("hopper", "triton"):
        products = (gemm(x, w, out_dtype=torch.float32, fast_accumulation=f, backend=backend) for f in (False, True))
        precise, fast = ((y - exact(x, w)).norm() for y in products)
        assert 5 * precise < fast


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "nvfp4", "s4s4"])
def test_in_a_cuda_graph_on_another_stream(name):
    recipe, x = RECIPES[name], torch.randn(16, 7168, device="cuda")
    w = quantize(torch.randn(576, 7168, device="cuda"), recipe.w)
    expected = gemm(quantize(-x, recipe.x), w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        y = gemm(quantize(x, recipe.x), w)
    x.neg_()
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "nvfp4", "s8s4"])
def test_under_torch_compile(device, name):
    recipe = RECIPES[name]

    def layer(x, w, bias):
        return gemm(quantize(x * 2, recipe.x), quantize_dual(w, recipe.w)[1], bias=bias).float() + 1

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for m in (5, 40):
        arguments = [torch.randn(shape, device=device).bfloat16() for shape in ((m, 256), (256, 64), (64,))]
        arguments[1:] = map(torch.nn.Parameter, arguments[1:])
        assert torch.equal(compiled(*arguments), layer(*arguments))


@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
def test_grouped_and_stateful_functions_under_torch_compile(device, name):
    recipe = RECIPES[name]

    def step(x, w, grad, splits, scaling):
        rowwise, columnwise = quantize_grouped(x, recipe.x, splits)
        grouped_wgrad(columnwise, columnwise, splits, grad)
        cast = scaling(x, splits=splits if scaling.groups else None).codes.float()
        return grouped_gemm(rowwise, quantize(w, recipe.w), splits), cast, grad, scaling.multiplier

    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    x, w = torch.randn(40, 128, device=device), torch.randn(2, 32, 128, device=device)
    for splits in ([7, 33], torch.tensor([7, 33], device=device)):
        results = [
            run(
                x,
                w,
                torch.ones(2, 128, 128, device=device),
                splits,
                DelayedScaling(Format("e4m3", "tensor"), groups=2 if name == "nvfp4" else None).to(device),
            )
            for run in (compiled, step)
        ]
        assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "fp8_rowwise"])
def test_a_gemm_that_starts_early_sees_what_the_kernel_before_it_wrote(name):
    """Quantizers let the next kernel start. Here that reads x, or weights, whose memory held other values."""
    recipe = Recipe.named(name)
    x, w = torch.randn(16, 4096, device="cuda").bfloat16(), torch.randn(8192, 4096, device="cuda").bfloat16()

    def calls():
        w_q = quantize(w, recipe.w)
        return gemm(quantize(x, recipe.x), w_q), gemm(quantize(x, recipe.x), quantize(w, recipe.w))

    expected = calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = calls()
    for turn in range(20):
        (w if turn % 2 else x).neg_()
        graph.replay()
        assert all(torch.equal(y, exact if turn % 2 else -exact) for y, exact in zip(results, expected, strict=True))


def test_bad_input_names_its_cause():
    def q(format, k=32):
        return quantize(torch.ones(4, k), format)

    block, int8, int4 = RECIPES["fp8_block"], Format("int8", "row"), Format("int4", "row")
    for call, message in [
        (lambda: gemm(q(int8), q(int8, 64)), r"\[m, k\] and \[n, k\]"),
        (lambda: gemm(q(int4), q(int8)), "need int4 weights"),
        (lambda: gemm(q(int8), q(block.w)), "cannot be multiplied"),
        (lambda: gemm(q(block.w), q(block.x)), "activations need blocks"),
        (lambda: gemm(q(block.x), q(block.w), fast_accumulation=True), "fast_accumulation"),
        (lambda: gemm(q(int8, 2**17), q(int8, 2**17)), "overflow"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_out_is_filled_and_returned(target, dtype):
    x, w = operands(target, "fp8_block", 20, 48, 128, groups=(2,))
    for call in (partial(gemm, x, w[0]), partial(grouped_gemm, x, w, [5, 15])):
        out = torch.full((20, 48), torch.nan, dtype=dtype, device=target.device)
        assert call(out=out, backend=target.backend) is out
        assert torch.equal(out, call(out_dtype=dtype, backend=target.backend))


def test_out_and_the_other_options_under_torch_compile(device):
    x, w = (quantize(torch.randn(32, 64, device=device), Format("bf16")) for _ in "xw")

    def into_a_window(store):
        gemm(x, w, out=store[:, 32:], sm_margin=2)
        return gemm(x, w, config="reference", sm_margin=2) + store[:, 32:]

    compiled = torch.compile(
        into_a_window, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    stores = torch.zeros(2, 32, 64, device=device)
    assert torch.equal(compiled(stores[0]), into_a_window(stores[1])) and torch.equal(*stores) and stores.any()


def test_a_bad_out_names_its_cause():
    x, w = (quantize(torch.ones(8, 8), Format("bf16")) for _ in "xw")
    gemm(x, w, out=torch.empty_like(x.codes))
    for options, message in [
        ({"out": torch.empty(8, 9)}, r"out must be bf16, fp16 or fp32 \[8, 8\]"),
        ({"out": torch.empty(8, 8, dtype=torch.int32)}, "out must be"),
        ({"out": torch.empty(8, 8), "out_dtype": torch.float16}, "is to be torch.float16, but out is torch.float32"),
        ({"out": torch.empty(1, 8).expand(8, 8)}, "expanded"),
        ({"out": x.codes}, "also an operand"),
    ]:
        with pytest.raises(ValueError, match=message):
            gemm(x, w, **options)
