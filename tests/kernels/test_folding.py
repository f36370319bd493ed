"""int4 weights whose group scales are folded into e4m3."""

import dataclasses
import random

import pytest
import torch

from gemmexp_kernels import Packed, Quantized, gemm, grouped_gemm, prepack, quantize
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.matmul import select
from gemmexp_kernels.spec import FOLDED, GemmSpec

BF16, FP8, W4 = (NAMED[name] for name in ("bf16", "e4m3/row/fp32", "int4/1x128/bf16"))
ON_HOPPER = pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)


def fold(w):
    return prepack(w, FP8, fold_scales=True)


def every_code(device="cpu"):
    """16 rows, each with the codes 0 to 7 and -8 to -1 in turn, in two groups whose scales are 56 and 3."""
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(16, 16)
    return Quantized(codes.to(device), torch.tensor([56, 3], dtype=torch.bfloat16, device=device).repeat(16, 1), W4)


def test_known_answers():
    values = fold(every_code()).dequantize()[5]
    assert values[:16].tolist() == [0, 56, 112, 160, 224, 288, 320, 384, -448, -384, -320, -288, -224, -160, -112, -56]
    assert values[128:144].tolist() == [0, 3, 6, 9, 12, 15, 18, 20, -24, -20, -18, -15, -12, -9, -6, -3]


def test_the_layout():
    """Changing it needs a new layout number, as users have saved weights."""
    packed = fold(every_code())
    assert (packed.layout, packed.format, packed.codes.shape) == (3, FP8, (2, 1, 1152))
    record = packed.codes[1, 0]
    # Threads 0 and 2 hold the codes 0 to 3 and -8 to -5, of each of their two rows.
    assert record[:4].tolist() == [0x07, 0x21] * 2 and record[32:36].tolist() == [0xEF, 0xCD] * 2
    assert record[1024:1040].view(torch.float8_e4m3fn).float().tolist() == [3, 6, 9, 12, 15, 18, 20, 24] * 2


@pytest.mark.parametrize("shape", [(3, 131, 290), (16, 128), (5, 2), (0, 256)])
def test_each_weight_is_rounded_to_e4m3_under_its_rows_scale(shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2.0 ** (torch.arange(shape[-1]) // 100)
    values[..., 1:2, :] = 0
    w = quantize(values.bfloat16(), W4)
    folded = Packed.from_state_dict(fold(w).state_dict())
    assert folded.shape == shape and folded.unpack().format == FP8
    assert ((folded.dequantize() - w.dequantize()).abs() <= w.dequantize().abs() / 16).all()
    assert torch.equal(fold(prepack(w, BF16)).codes, folded.codes)


def test_a_scale_that_is_no_number_spoils_only_its_row():
    w = every_code()
    w.scales[3, 1] = float("nan")
    assert fold(w).dequantize().isnan().all(1).tolist() == [row == 3 for row in range(16)]


def test_folded_weights_are_packed_anew_only_for_16_bits():
    folded, x = fold(every_code()), quantize(torch.ones(2, 256), BF16)
    assert prepack(folded) is prepack(folded, FP8) is fold(folded) is folded
    with pytest.raises(ValueError, match="prepacked for 8-bit activations"):
        gemm(x, folded)
    assert torch.equal(gemm(x, prepack(folded, BF16)), gemm(x, folded.unpack()))


def test_what_cannot_be_folded_is_refused():
    w = every_code()
    for call, message in [
        (lambda: prepack(w, BF16, fold_scales=True), "for FP8 activations, not for bf16"),
        (lambda: fold(quantize(torch.ones(16, 128), NAMED["int4/1x32/bf16"])), "groups of 128"),
        (lambda: fold(quantize(torch.ones(16, 128), NAMED["int4/1x128/bf16/asym"])), "without zero points"),
        (lambda: fold(dataclasses.replace(w, scales=-w.scales)), "scale is negative"),
        (lambda: dataclasses.replace(fold(w), format=NAMED["e5m2/row/fp32"]), "are in e4m3/row/fp32"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("x_name", ["e4m3/row/fp32", "e5m2/tensor/fp32"])
def test_dense_and_grouped(target, assert_near, x_name):
    target.require(FP8)
    x = quantize(target.draw("x", 21, 288), NAMED[x_name], backend="reference")
    w, bias = fold(quantize(target.draw("w", 3, 72, 288), W4, backend="reference")), target.draw("bias", 3, 72)
    expected = x.dequantize() @ w.dequantize().mT + bias[:, None]
    y = grouped_gemm(x, w, [5, 0, 16], bias=bias, backend=target.backend)
    assert_near(y, torch.cat([expected[0, :5], expected[2, 5:]]))
    assert_near(gemm(x, w[1], bias=bias[1], backend=target.backend), expected[1])


@ON_HOPPER
def test_the_kernel_looks_up_every_code_exactly(target):
    w, identity = fold(every_code(target.device)), torch.eye(256, device=target.device).to(torch.float8_e4m3fn)
    x = Quantized(identity, torch.ones(256, 1, device=target.device), FP8)
    assert torch.equal(gemm(x, w, backend="hopper").float(), w.dequantize().T)


@ON_HOPPER
@pytest.mark.parametrize("half", range(2))
def test_every_config_is_right(target, assert_near, half):
    pick = random.Random(half)
    for config in list(select.candidates(GemmSpec("dense", FP8, FP8, packed=FOLDED)))[half::2]:
        splits, n, k = [*(pick.choice([0, 1, 17, 130]) for _ in range(4)), 777], pick.choice([584, 2120]), 1056
        x, w = quantize(target.draw("x", sum(splits), k), FP8), fold(quantize(target.draw("w", 5, n, k), W4))
        expected = grouped_gemm(x, w, splits, out_dtype=torch.float32, backend="reference")
        assert_near(grouped_gemm(x, w, splits, config=config), expected)
        for m in (3, 200, 777):
            assert_near(gemm(x[:m], w[0], config=config), x[:m].dequantize() @ w[0].dequantize().T)


def test_under_torch_compile():
    w, x = fold(every_code()), quantize(torch.randn(3, 256), FP8)
    assert torch.equal(torch.compile(lambda: gemm(x, w), fullgraph=True, backend="aot_eager")(), gemm(x, w))
