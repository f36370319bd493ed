"""A few tokens are quantized inside the GEMM, to the very codes that the quantizer would give it."""

import itertools

import pytest
import torch

from gemmexp_kernels import Linear, Recipe, gemm, quantize, warm_up
from gemmexp_kernels.backends.hopper.config import Tiling
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.matmul import layer, tables
from gemmexp_kernels.quantizing_gemm import BATCHES, in_one_launch, quantize_and_multiply

BLOCK, CPU, BF16 = Recipe.named("fp8_block"), torch.device("cpu"), torch.bfloat16
on_hopper = pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)


def multiply(x, n=256, out_dtype=BF16, bias=None):
    return quantize_and_multiply(x, BLOCK.x, layer.unfilled(BLOCK.w, n, x.shape[1], device=CPU), bias, out_dtype)


def zeros(m, k=512, dtype=BF16):
    return torch.zeros(m, k, dtype=dtype)


def same_bits(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a.nan_to_num(), b.nan_to_num())


@pytest.mark.parametrize("m", [1, 4, 5, 9, 16])
def test_a_few_tokens_take_one_launch_of_a_kernel_that_holds_them(launches, interpreter, m):
    module = Linear(512, 256, recipe="fp8_block", dtype=torch.float16).freeze().requires_grad_(False)
    module(zeros(m, dtype=torch.float16))
    (launched,) = launches
    assert launched.kernel.source.type == "fp16" and launched.kernel.source.most_tokens >= m


@pytest.mark.parametrize(
    "options",
    [
        {"x": zeros(BATCHES[-1] + 1)},
        {"x": zeros(4, dtype=torch.float32)},
        {"x": zeros(4, 528)},
        {"x": zeros(9), "n": 2**16 + 64},
        {"x": zeros(4), "out_dtype": torch.float32},
        {"x": zeros(4, 1024)[:, :512]},
        {"x": zeros(1, 2049)[0, 1:].view(4, 512)},
        {"x": zeros(4), "bias": torch.zeros(512)[::2]},
    ],
)
def test_what_that_kernel_cannot_take_is_quantized_first(launches, interpreter, options):
    multiply(**options)
    assert [each.kernel.source for each in launches] == [None]


def test_a_reused_plan_follows_the_tokens(launches):
    w, tokens = layer.unfilled(BLOCK.w, 256, 512, device=CPU), [zeros(4), zeros(4)]
    for x in tokens:
        quantize_and_multiply(x, BLOCK.x, w, None, BF16)
    for x, launched in zip(tokens, launches, strict=True):
        assert x.data_ptr().to_bytes(8, "little") in launched.arguments


def test_it_is_checked_like_any_gemm(launches):
    w = layer.unfilled(BLOCK.w, 256, 512, device=CPU)
    with pytest.raises(ValueError, match=r"must be \[m, k\] and \[n, k\]"):
        quantize_and_multiply(zeros(4, 256), BLOCK.x, w, None, BF16)
    with pytest.raises(ValueError, match="bias must be"):
        quantize_and_multiply(zeros(4), BLOCK.x, w, torch.zeros(8), BF16)


@pytest.mark.parametrize(
    ("tiling", "fused"),
    [
        ("64x16_swapped_splitk4_2ctas", "64x16_swapped_splitk4_2ctas"),
        ("64x16_swapped_2ctas_in_turns", "64x16_swapped_2ctas_in_turns"),
        ("64x32_swapped_splitk2_2ctas", "64x16_swapped_splitk2_2ctas"),
        ("64x16_swapped_splitk8_2ctas", None),
        ("64x48_2ctas", None),
    ],
)
def test_the_config_follows_that_of_the_plain_gemm(launches, interpreter, tiling, fused):
    table = {"dense_fp8block_fp8block": {"16x256x512": f"hopper_{tiling}"}}
    tables.write(tables.users_file("Fake GPU"), "Fake GPU", table)
    multiply(zeros(3))
    assert [(each.kernel.tiling.name, bool(each.kernel.source)) for each in launches] == [
        (fused or tiling, bool(fused))
    ]


def test_warm_up_builds_these_kernels_too(launches, interpreter):
    from gemmexp_kernels.backends.hopper import launch

    warm_up("fp8_block", 256, 512, max_m=12, device="cpu")
    built = launch.load.cache_info().misses
    for m in range(1, 13):
        multiply(zeros(m))
    assert launch.load.cache_info().misses == built and all(each.kernel.source for each in launches[-12:])


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "format", "out_dtype"),
    [(BF16, "e4m3/1x128/fp32", BF16), (torch.float16, "e5m2/1x128/pow2", torch.float16)],
)
def test_every_config_gives_the_bits_of_two_launches(target, dtype, format, out_dtype):
    # Uneven splits of K; few k-blocks with several tiles for each CTA; and many rounds of the stages.
    for m, (n, k) in itertools.product((1, 4, 7, 9, 16), ((200, 1152), (40008, 128), (20000, 640), (72, 16384))):
        x, bias = target.draw("x", m, k, dtype=dtype), target.draw("bias", 1, n)[0]
        x[-1, :128], x[m // 2, -16:] = 0, torch.finfo(dtype).tiny
        if m > 4:
            x[2, 5], x[3, -1], x[4, 0] = torch.nan, torch.inf, torch.finfo(dtype).max
        w, tokens = quantize(target.draw("w", n, k), BLOCK.w), quantize(x, NAMED[format])
        for width, split, in_turns in ((16, 1, 0), (16, 1, 1), (32, 1, 0), (16, 2, 0), (32, 4, 0), (16, 8, 0)):
            if k >= 128 * split:
                config = f"hopper_{Tiling(64, width, True, split_k=split, ctas_per_sm=2, in_turns=in_turns).name}"
                expected = gemm(tokens, w, bias=bias, out_dtype=out_dtype, config=config)
                assert same_bits(in_one_launch(x, NAMED[format], w, bias, out_dtype, config), expected), (m, n, config)


@on_hopper
def test_each_layer_of_a_chain_reads_what_the_one_before_wrote(target, assert_near):
    """A launch starts before the one ahead of it has finished."""
    w, x = quantize(target.draw("w", 2048, 2048).sign() / 45, BLOCK.w), target.draw("x", 5, 2048)
    steps = [x]
    for _ in range(20):
        steps.append(in_one_launch(steps[-1], BLOCK.x, w, None, BF16))
    for before, after in itertools.pairwise(steps):
        assert_near(after, quantize(before, BLOCK.x).dequantize() @ w.dequantize().T)
