import json
import random

import pytest
import torch

from gemmexp_kernels import Format, Quantized, quantize, quantize_dual, quantize_grouped
from gemmexp_kernels.quantizers import hopper

ROWS, SQUARES = Format("e4m3", (1, 128)), Format("e4m3", (128, 128))
FORMATS = [ROWS, SQUARES, Format("e5m2", (1, 128), "pow2"), Format("e4m3", (128, 128), "pow2")]
VECTORS = [
    f"fp8_{block}_{scale}{edge}"
    for block in ("1x128", "128x128")
    for scale in ("fp32", "pow2")
    for edge in ("", "_ragged")
]


def by_reference(x, format):
    return quantize(x.cpu(), format, backend="reference")


def test_known_answer(target):
    x = torch.zeros(3, 130, dtype=torch.bfloat16, device=target.device)
    x[0, :5] = torch.tensor([7.0, -3.5, 17 / 64, 19 / 64, -0.0])
    x[1, 129] = 3.0
    q = quantize(x, ROWS, backend=target.backend)
    # The multiplier is 448 / 7 = 64, and 17 and 19 are ties that go to the even codes 16 and 20.
    assert q.codes[0, :5].view(torch.uint8).tolist() == [0x7E, 0xF6, 0x58, 0x5A, 0x80]
    assert q.scales[0].tolist() == [1 / 64, 1.0] and q.scales[2].tolist() == [1.0, 1.0]
    powers = quantize(x, Format("e4m3", (1, 128), "pow2"), backend=target.backend)
    assert powers.scales[1].tolist() == [1.0, 1 / 128] and powers.codes[1, 129].item() == 384


@pytest.mark.parametrize("name", [*VECTORS, "fp8_1x128_fp32_e5m2", "fp8_1x128_pow2_e5m2"])
def test_matches_transformer_engine(target, test_data, name):
    vector = json.loads((test_data / "vectors" / f"{name}.json").read_text())
    params, expected, (rows, columns) = vector["params"], vector["expected"], vector["shape"]
    index = vector.get("index", slice(None))
    x, codes = torch.zeros(rows * columns, dtype=torch.bfloat16), torch.zeros(rows * columns, dtype=torch.uint8)
    x[index], codes[index] = torch.tensor(vector["x"]).bfloat16(), torch.tensor(expected["codes"], dtype=torch.uint8)
    format = Format(params["fmt"], tuple(params["block"]), "pow2" if params["pow2"] else "fp32")
    x = x.view(rows, columns).to(target.device)
    for q in quantize(x, format, backend=target.backend), quantize_dual(x.T, format, backend=target.backend)[1]:
        assert torch.equal(q.codes.cpu().view(torch.uint8).flatten(), codes)
        assert q.scales.flatten().tolist() == expected["scales"]


@pytest.mark.parametrize("seed", range(8))
def test_both_orientations_equal_the_reference(target, assert_same, seed):
    pick, format = random.Random(seed), FORMATS[seed % 4]
    shape = (*pick.choice([(), (2,)]), pick.choice([1, 77, 128, 256, 300]), pick.choice([1, 96, 128, 200, 400]))
    x = target.draw("x", *shape, dtype=pick.choice([torch.bfloat16, torch.float16, torch.float32]), seed=seed)
    rowwise, transposed = quantize_dual(x, format, backend=target.backend)
    assert_same(rowwise, by_reference(x, format))
    assert_same(transposed, by_reference(x.mT, format))
    assert_same(quantize(x, format, backend=target.backend), rowwise)


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_hoppers_own_quantizer_equals_tritons(target, format, dtype):
    """With zeros, subnormal values, an infinity and a NaN, in a window, and with splits that overrun the rows."""
    x = target.draw("x", 2, 1040, 464, dtype=dtype)[..., 8:408]
    x[0, :128], x[1, :128, :128], x[1, 500, 7], x[1, 900, 300] = 0, torch.finfo(dtype).tiny / 8, -torch.inf, torch.nan
    assert hopper.filled("hopper", x, *quantize_dual(x, format, backend="triton"))
    splits = torch.tensor([0, 129, -4, *[3] * 70, 256, 9999, 5], dtype=torch.int32, device=x.device)

    def copies(backend):
        made = list(quantize_dual(x, format, backend=backend))
        if format.block == ROWS.block:
            rowwise, columnwise = quantize_grouped(x[1], format, splits, backend=backend)
            made += rowwise, columnwise[: 2 + 70 + 2 + 4]
        return [each.float() for copy in made for each in (copy.codes, copy.scales)]

    torch.testing.assert_close(copies("hopper"), copies("triton"), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "view", [lambda x: x[1:, 3:], lambda x: x.T, lambda x: x[::2, ::3], lambda x: x[:1].expand(9, -1)]
)
def test_strided_input(target, assert_same, view):
    x = view(target.draw("x", 140, 272))
    assert_same(quantize(x, ROWS, backend=target.backend), by_reference(x, ROWS))


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_with_one_one(target, format):
    x = torch.zeros(130, 260, dtype=torch.bfloat16, device=target.device)
    x[129, 3] = 1
    values = quantize(x, format, backend=target.backend).dequantize()
    assert values.count_nonzero() == 1 and values[129, 3].item() == pytest.approx(1, rel=1e-6)


def test_nan_and_infinity_stay_in_their_blocks(target):
    x = torch.ones(3, 256, dtype=torch.bfloat16, device=target.device)
    x[0, 0], x[1, 0] = float("nan"), float("-inf")
    q = quantize(x, ROWS, backend=target.backend)
    values = q.dequantize()
    assert values[0, 0].isnan() and values[1, 0] == -448 and q.scales[:2, 0].tolist() == [1, 1]
    assert torch.allclose(values[:, 1:], torch.ones_like(values[:, 1:]))


def test_empty_matrix(target):
    q = quantize(torch.zeros(0, 256, device=target.device), ROWS, backend=target.backend)
    assert q.scales.shape == (0, 2) and q.dequantize().shape == (0, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Format("e4m4"), "element must be one of"),
        (lambda: Format("e4m3", (1, 100)), "block"),
        (lambda: Format("bf16", (1, 128)), "no scales"),
        (lambda: quantize(torch.zeros(4), ROWS), "2 or 3 dimensions"),
        (lambda: quantize(torch.zeros(4, 4, dtype=torch.int32), ROWS), "torch.int32"),
        (lambda: quantize(torch.zeros(4, 4), ROWS, backend="hopper"), "compute capability 9.0"),
        (lambda: quantize(torch.zeros(4, 4), ROWS, backend="fast"), "backend must be one of"),
        (lambda: quantize_grouped(torch.zeros(4, 4), ROWS, [2, 4]), "counts, not offsets"),
        (lambda: quantize_grouped(torch.zeros(4, 4), ROWS, [5, -1]), "negative"),
        (lambda: quantize_grouped(torch.zeros(4, 4), ROWS, [2.0, 2.0]), "whole numbers"),
        (lambda: Quantized(torch.zeros(4, 4).to(torch.float8_e4m3fn), torch.ones(1, 1), ROWS), r"\[4, 1\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
