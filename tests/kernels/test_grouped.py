import random

import pytest
import torch
import torch.nn.functional as F

from gemmexp_kernels import (
    Format,
    Quantized,
    Recipe,
    grouped_gemm,
    grouped_wgrad,
    quantize,
    quantize_dual,
    quantize_grouped,
)

ROWS, SQUARES = Format("e4m3", (1, 128)), Format("e4m3", (128, 128))
RECIPES = {
    "fp8": Recipe(ROWS, SQUARES, ROWS),
    "hybrid": Recipe(ROWS, SQUARES, Format("e5m2", (1, 128), "pow2")),
    "bf16": Recipe(*[Format("bf16")] * 3),
    "fp16": Recipe(*[Format("fp16")] * 3),
    "tensor": Recipe(Format("e4m3", "tensor"), Format("e4m3", "tensor"), Format("e5m2", "tensor")),
    "row": Recipe(*[Format("e4m3", "row")] * 3),
    "mx": Recipe(*[Format("e4m3", (1, 32), "e8m0")] * 3),
    "nvfp4": Recipe(*(Format("e2m1", (height, 16), "e4m3") for height in (1, 16, 1))),
}


def odd_problem(target, seed):
    """Splits, n and k. The interpreter is slow, so only a GPU gets sizes that take many tiles."""
    pick, large = random.Random(seed), target.device.type == "cuda" and seed % 2
    sizes = [0, 0, 1, 15, 128, 129, 200] + ([256, 700, 2577] * 2 if large else [])
    splits = [pick.choice(sizes) for _ in range(pick.choice([1, 3, 40 if large else 4]))]
    splits[pick.randrange(len(splits))] += 1
    widths = [576, 1376, 2112, 2880] if large else [16, 96, 128, 272]
    return splits, pick.choice(widths), pick.choice(widths)


def product(x, w, splits):
    parts = x.dequantize().double().split(splits)
    return torch.cat([part @ w[group].dequantize().double().T for group, part in enumerate(parts)])


def weight_gradient(dy, x, recipe, splits):
    def decoded(rows, format):
        return quantize(F.pad(rows.T, (0, len(rows) % 2)), format, backend="reference").dequantize().double()

    pairs = zip(dy.split(splits), x.split(splits), strict=True)
    return torch.stack([decoded(a, recipe.dy) @ decoded(b, recipe.x).T for a, b in pairs])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RECIPES)
def test_forward_and_input_gradient(target, assert_near, name, seed):
    recipe, (splits, n, k) = RECIPES[name], odd_problem(target, seed + 4 * list(RECIPES).index(name))
    target.require(recipe.x)
    x, _ = quantize_grouped(target.draw("x", sum(splits), k), recipe.x, splits, columnwise=False)
    dy, _ = quantize_grouped(target.draw("dy", sum(splits), n), recipe.dy, splits, columnwise=False)
    w, w_t = quantize_dual(target.draw("w", len(splits), n, k) / 16, recipe.w)
    out_dtype = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32][seed]
    bias = target.draw("bias", len(splits), n, dtype=out_dtype) * 8 if seed else None
    y = grouped_gemm(x, w, splits, bias=bias, out_dtype=out_dtype, backend=target.backend)
    counts = torch.tensor(splits, device=target.device)
    assert y.dtype == out_dtype
    assert_near(y, product(x, w, splits) + (0 if bias is None else bias.repeat_interleave(counts, 0)))
    assert_near(grouped_gemm(dy, w_t, counts, backend=target.backend), product(dy, w_t, splits))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RECIPES)
def test_weight_gradient(target, assert_near, name, seed):
    recipe, (splits, n, k) = RECIPES[name], odd_problem(target, seed + 4 * list(RECIPES).index(name))
    target.require(recipe.x)
    dy, x = target.draw("dy", sum(splits), n), target.draw("x", sum(splits), k)
    operands = quantize_grouped(dy, recipe.dy, splits)[1], quantize_grouped(x, recipe.x, splits)[1]
    exact = weight_gradient(dy, x, recipe, splits)
    out = torch.full_like(exact, torch.nan, dtype=torch.bfloat16 if seed > 1 else torch.float32)
    assert grouped_wgrad(*operands, splits, out, accumulate=False, backend=target.backend) is out
    assert_near(out, exact)
    assert_near(grouped_wgrad(*operands, splits, out, backend=target.backend), 2 * exact)


@pytest.mark.parametrize("name", ["fp8", "bf16", "tensor", "nvfp4"])
def test_empty_experts_gradients_are_untouched(target, assert_near, name):
    recipe, splits = RECIPES[name], [162, 0, 2577, 446, 0, 83]
    dy, x = target.draw("dy", sum(splits), 32), target.draw("x", sum(splits), 48)
    operands = quantize_grouped(dy, recipe.dy, splits)[1], quantize_grouped(x, recipe.x, splits)[1]
    out = torch.full((6, 32, 48), -0.0, device=target.device)
    assert_near(grouped_wgrad(*operands, splits, out, backend=target.backend), weight_gradient(dy, x, recipe, splits))
    assert out[[1, 4]].signbit().all()


@pytest.mark.parametrize("name", ["fp8", "bf16", "tensor", "mx"])
def test_nan_stays_within_its_group(target, name):
    recipe, splits = RECIPES[name], [70, 3, 60]
    x = target.draw("x", 133, 128)
    x[70:73] = torch.nan
    rowwise, columnwise = quantize_grouped(x, recipe.x, splits)
    y = grouped_gemm(rowwise, quantize(target.draw("w", 3, 64, 128), recipe.w), splits, backend=target.backend)
    assert torch.equal(y.isnan().any(1), x.isnan().any(1))
    dw = grouped_wgrad(
        columnwise, columnwise, splits, torch.zeros(3, 128, 128, device=x.device), backend=target.backend
    )
    assert dw.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["fp8", "bf16"])
def test_any_strides_are_read_rightly_or_refused(target, assert_near, name):
    recipe, splits = RECIPES[name], [33, 100]
    x, w = quantize(target.draw("x", 133, 203), recipe.x), quantize(target.draw("w", 2, 75, 203), recipe.w)
    scattered = Quantized(x.codes.T.contiguous().T, None if x.scales is None else x.scales.contiguous(), x.format)
    backend = target.backend
    if backend == "hopper":
        with pytest.raises(ValueError, match="multiple of 16 bytes"):
            grouped_gemm(x, w, splits, backend=backend)
        backend = "auto"
    for operand in (x, scattered):
        assert_near(grouped_gemm(operand, w, splits, backend=backend), product(x, w, splits))


def test_row_major_scales_and_sliced_rows(target, assert_near):
    x, w = quantize(target.draw("x", 140, 384), ROWS)[3:], quantize(target.draw("w", 2, 144, 384), SQUARES)
    for operand in (x, Quantized(x.codes, x.scales.contiguous(), ROWS)):
        assert_near(grouped_gemm(operand, w, [7, 130], backend=target.backend), product(x, w, [7, 130]))


def test_no_rows_and_no_sum(target):
    w, bias = quantize(target.draw("w", 2, 16, 32), SQUARES), target.draw("bias", 2, 16)
    rowwise, columnwise = quantize_grouped(torch.zeros(0, 32, device=target.device), ROWS, [0, 0])
    assert grouped_gemm(rowwise, w, [0, 0], backend=target.backend).shape == (0, 16)
    out = torch.ones(2, 32, 32, device=target.device)
    assert not grouped_wgrad(columnwise, columnwise, [0, 0], out, accumulate=False, backend=target.backend).any()
    x, w = quantize(bias[:, :0], ROWS), quantize(bias.new_zeros(2, 16, 0), SQUARES)
    assert torch.equal(grouped_gemm(x, w, [1, 1], bias=bias, backend=target.backend), bias)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "tensor", "nvfp4"])
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_wrong_splits_on_the_device_stay_inside_the_tensors(assert_near, backend, name):
    x, w = torch.randn(300, 256, device="cuda"), quantize(torch.randn(3, 128, 256, device="cuda"), RECIPES[name].w)
    splits = torch.tensor([-5, 200, 2**31 - 1], device="cuda")
    rowwise, columnwise = quantize_grouped(x, RECIPES[name].x, splits)
    assert_near(grouped_gemm(rowwise, w, splits, backend=backend), product(rowwise, w, [0, 200, 100]))
    guarded = torch.zeros(5, 256, 256, device="cuda")
    grouped_wgrad(columnwise, columnwise, splits, guarded[1:4], backend=backend)
    assert not guarded[[0, 1, 4]].any()


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [9, 32, 33, 65, 256, 1500])
@pytest.mark.parametrize("busy", [0.01, 0.3, 1])
def test_hundreds_of_groups_of_which_few_or_all_have_rows(assert_near, groups, busy):
    pick = random.Random(groups)
    splits = [pick.choice([1, 2, 17, 70]) * (pick.random() < busy) for _ in range(groups)]
    splits[pick.choice([0, 31 % groups, -1])] += 1
    x = quantize(torch.randn(sum(splits), 128, device="cuda"), ROWS)
    w = quantize(torch.randn(groups, 328, 128, device="cuda"), SQUARES)
    expected = product(x, w, splits)
    assert_near(grouped_gemm(x, w, splits), expected)
    last = max(group for group, rows in enumerate(splits) if rows)
    wrong = [rows or -3 for rows in splits[:last]] + [2**31 - 1] * (groups - last)
    assert_near(grouped_gemm(x, w, torch.tensor(wrong, device="cuda")), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_offsets_past_two_to_the_31(assert_near, backend):
    w = torch.zeros(64, 14336, 4096, dtype=torch.bfloat16, device="cuda")
    w[-1].normal_()
    x, w = quantize(torch.randn(64 * 16, 4096, device="cuda"), ROWS), quantize(w, SQUARES)
    y = grouped_gemm(x, w, [16] * 64, backend=backend)
    assert_near(y[-16:], x[-16:].dequantize() @ w[63].dequantize().T)
    assert y[-16:].any() and not y[:-16].any()


def test_bad_input_names_its_cause():
    x, w = quantize(torch.ones(4, 32), ROWS), quantize(torch.ones(2, 16, 32), SQUARES)
    columnwise = quantize_grouped(torch.ones(4, 32), ROWS, [2, 2])[1]
    for call, message in [
        (lambda: grouped_gemm(x, w, [4]), "each of 2 groups"),
        (lambda: grouped_gemm(x, w[0], [2, 2]), r"\[groups, n, k\]"),
        (lambda: grouped_gemm(x.codes, w, [2, 2]), "must be Quantized"),
        (lambda: grouped_gemm(quantize(torch.ones(4, 32), Format("int8", "row")), w, [2, 2]), "cannot be multiplied"),
        (lambda: grouped_gemm(x, w, [2, 2], bias=torch.ones(16)), r"bias must be .* \[2, 16\]"),
        (lambda: grouped_gemm(x, w, [2, 2], out_dtype=torch.int8), "out_dtype"),
        (lambda: grouped_wgrad(x, x, [2, 2], torch.ones(2, 32, 32)), "from quantize_grouped"),
        (lambda: grouped_wgrad(columnwise, columnwise, [200, 2], torch.ones(2, 32, 32)), "was not made with"),
        (lambda: grouped_wgrad(columnwise, columnwise, [2, 2], torch.ones(1, 32, 32).expand(2, -1, -1)), "expanded"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
