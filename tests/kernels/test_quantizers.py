"""Every format but the 128-blocks, whose grouped forms have a file of their own."""

import json
import random

import pytest
import torch

from gemmexp_kernels import DelayedScaling, Format, quantize, quantize_dual, quantize_scaled
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.quantized import decode

TENSOR, MX = Format("e4m3", "tensor"), Format("e4m3", (1, 32), "e8m0")
NVFP4, NVFP4_2D = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (16, 16), "e4m3")
FORMATS = [name for name, format in NAMED.items() if format.scheme not in ("wide", "block", "group", "mxfp4")]


def row(target, values, width):
    x = torch.zeros(1, width, dtype=torch.bfloat16, device=target.device)
    x[0, : len(values)] = torch.tensor(values)
    return x


def as_bytes(tensor):
    return tensor.cpu().contiguous().view(torch.uint8).flatten().tolist()


def read_vector(test_data, name, target):
    vector = json.loads((test_data / "vectors" / f"{name}.json").read_text())
    x = torch.tensor(vector["x"]).bfloat16().view(vector["shape"]).to(target.device)
    return x, vector["params"], vector["expected"]


def test_known_answers(target):
    def run(values, width, format):
        return quantize(row(target, values, width), format, backend=target.backend)

    # 7.5 / 7.5 gives a step of 1. Ties go to even, and the positive extreme is clipped.
    q = run([7.5, -7.5, 0.5, 1.5, -2.5, 3], 6, Format("int4", "row"))
    assert as_bytes(q.codes) == [0x87, 0x20, 0x3E] and q.scales.item() == 1
    # 449 / 448 is just over 1, so the exponent rounds up to 2^1.
    q = run([448, *[0] * 31, 450], 64, MX)
    assert as_bytes(q.scales) == [127, 128] and q.dequantize()[0, ::32].tolist() == [448, 448]
    q = run([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5], 16, NVFP4)
    assert as_bytes(q.codes)[:4] == [0x07, 0x22, 0x44, 0xE6] and q.scales.float().item() == 448
    assert q.dequantize()[0, :8].tolist() == pytest.approx([6, 0, 1, 1, 2, 2, 4, -4])


@pytest.mark.parametrize("element", ["int8", "int4"])
def test_integers_match_torchao(target, test_data, element):
    x, _, expected = read_vector(test_data, f"{element}_rowwise", target)
    q = quantize(x, Format(element, "row"), backend=target.backend)
    assert decode(q.codes, q.format).flatten().tolist() == expected["codes"]
    assert q.scales.flatten().tolist() == expected["scales"]
    assert element == "int8" or as_bytes(q.codes) == expected["packed"]


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_mxfp8_matches_torchao(target, test_data, element):
    x, _, expected = read_vector(test_data, f"mxfp8_{element}", target)
    for prefix, q in zip(
        ("", "t_"), quantize_dual(x, Format(element, (1, 32), "e8m0"), backend=target.backend), strict=True
    ):
        if not prefix or "t_codes" in expected:
            assert (as_bytes(q.codes), as_bytes(q.scales)) == (expected[prefix + "codes"], expected[prefix + "scales"])


@pytest.mark.parametrize("name", ["1d", "1d_allzero", "1d_order", "1d_rht", "1d_ties", "2d", "2d_ties"])
def test_nvfp4_matches_transformer_engine(target, test_data, name):
    x, params, expected = read_vector(test_data, f"nvfp4_{name}", target)
    format = NVFP4_2D if name.startswith("2d") else NVFP4
    results = {"": quantize(x, format, backend=target.backend)}
    if "t_packed" in expected:
        results["t_"] = quantize_dual(x, format, hadamard=params.get("rht", False), backend=target.backend)[1]
    for prefix, q in results.items():
        assert as_bytes(q.codes) == expected[prefix + "packed"]
        assert as_bytes(q.scales.view(torch.uint8).repeat_interleave(format.block[0], 0)) == expected[prefix + "scales"]
        assert q.tensor_scale.item() == (torch.tensor(expected[prefix + "amax"]) / torch.tensor(2688.0)).item()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", FORMATS)
def test_both_orientations_equal_the_reference(target, assert_same, name, seed):
    pick, format = random.Random(f"{name} {seed}"), NAMED[name]
    large = [2112, 9000] if target.device.type == "cuda" else []
    shape = (*pick.choice([(), (2,)]), pick.choice([2, 78, 96]), pick.choice([2, 96, 202, 400, *large]))
    x = target.draw("x", *shape, dtype=pick.choice([torch.bfloat16, torch.float16, torch.float32]), seed=seed)
    x = x[..., 1:-1, 1:-1] if seed and min(shape[-2:]) > 2 else x
    rowwise, transposed = quantize_dual(x, format, backend=target.backend)
    assert_same(rowwise, quantize(x.cpu(), format, backend="reference"))
    assert_same(transposed, quantize(x.cpu().mT, format, backend="reference"))
    assert_same(quantize(x, format, backend=target.backend), rowwise)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_with_one_one(target, name):
    x = torch.zeros(20, 64, dtype=torch.bfloat16, device=target.device)
    assert not quantize(x, NAMED[name], backend=target.backend).dequantize().any()
    x[19, 3] = 1
    values = quantize(x, NAMED[name], backend=target.backend).dequantize()
    assert values.count_nonzero() == 1 and values[19, 3].item() == pytest.approx(1, rel=0.07)


@pytest.mark.parametrize("name", FORMATS)
def test_nan_is_never_hidden(target, name):
    q = quantize(row(target, [1, float("nan")], 64), NAMED[name], backend=target.backend)
    assert q.dequantize()[0, 1].isnan()


def test_hadamard_cancels_between_two_operands(target, assert_same):
    x = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).bfloat16().to(target.device)
    x[:, 7] *= 30
    q = quantize(x, NVFP4, hadamard=True, backend=target.backend)
    assert_same(q, quantize(x.cpu(), NVFP4, hadamard=True, backend="reference"))
    rotated, exact = q.dequantize(), x.float() @ x.float().T
    assert rotated.abs().max() < x.abs().max() / 2
    assert (rotated @ rotated.T - exact).norm() < 0.1 * exact.norm()


def test_stochastic_rounding_is_unbiased_between_neighbours(target, assert_same):
    values = [6, 0.125, 0.5, 0.8125, 1.875, 2.25, -3, -3.5, 4.5, 5.75]
    x = row(target, values, 16).repeat(256, 16)
    q = quantize(x, NVFP4, seed=3, backend=target.backend)
    assert_same(q, quantize(x.cpu(), NVFP4, seed=torch.tensor(3), backend="reference"))
    draws = decode(q.codes, NVFP4).view(-1, 16)[:, : len(values)]
    assert draws.amin(0).tolist() == [6, 0, 0.5, 0.5, 1.5, 2, -3, -4, 4, 4]
    assert draws.amax(0).tolist() == [6, 0.5, 0.5, 1, 2, 3, -3, -3, 6, 6]
    assert draws.mean(0).tolist() == pytest.approx(values, abs=0.05)
    assert not torch.equal(q.codes, quantize(x, NVFP4, seed=4, backend=target.backend).codes)


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_given_scale_saturates_and_reports_the_unscaled_amax(target, element, dual):
    x, format = target.draw("x", 77, 203), Format(element, "tensor")
    multiplier, amax = torch.tensor([3000.0], device=x.device), torch.zeros((), device=x.device)
    results = quantize_scaled(x, format, multiplier, amax, dual=dual, backend=target.backend)
    q = results[0] if dual else results
    expected = (x.float() * 3000).clamp(-format.largest, format.largest).to(q.codes.dtype)
    assert as_bytes(q.codes) == as_bytes(expected) and q.scales.item() == pytest.approx(1 / 3000)
    assert not dual or as_bytes(results[1].codes) == as_bytes(expected.T)
    quantize_scaled(x / 2, format, multiplier, amax, backend=target.backend)
    assert amax == x.abs().max()


@pytest.mark.parametrize("dual", [False, True])
def test_delayed_scaling_follows_its_history(target, dual):
    scaling = DelayedScaling(TENSOR, amax_history=2, margin=1, backend=target.backend).to(target.device, torch.bfloat16)
    x = torch.zeros(3000 if target.device.type == "cuda" else 70, 2000 if target.device.type == "cuda" else 200)
    x = x.to(target.device)
    # Each step's amax, and the multiplier after it: 448 / 2 over the larger of the last two that were not zero.
    before = 1
    for step, (amax, after) in enumerate(
        [(7, 32), (3.5, 32), (0, 32), (1.75, 64), (float("inf"), 64), (1, 64), (2, 112)]
    ):
        x.zero_()[step * 11, -step] = -amax
        q = scaling(x, dual)[0] if dual else scaling(x)
        assert q.scales.item() == pytest.approx(1 / before) and q.codes[step * 11, -step].item() == max(
            -448, -amax * before
        )
        assert scaling.multiplier.item() == after
        before = after
    assert set(scaling.state_dict()) == {"multiplier", "history", "position"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Format("e2m1", (1, 16)), "needs scale e4m3"),
        (lambda: Format("int8", "tensor"), "needs a block of 'row'"),
        (lambda: quantize(torch.ones(2, 3), NVFP4), "two codes a byte"),
        (lambda: quantize(torch.ones(2, 24), NVFP4, hadamard=True), "runs of 16"),
        (lambda: quantize(torch.ones(2, 32), MX, seed=1), "for NVFP4"),
        (lambda: quantize_scaled(torch.ones(2, 32), MX, torch.ones(1), torch.ones(1)), 'block="tensor"'),
        (lambda: quantize_scaled(torch.ones(2, 32), TENSOR, 2.0, torch.ones(1)), "multiplier must be a tensor"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
