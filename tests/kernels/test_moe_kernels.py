"""Each Triton kernel of the MoE layer against its twin, with dead rows as a GPU has them."""

from dataclasses import replace

import pytest
import torch

from gemmexp_kernels import backends, quantize, quantize_grouped, split_columnwise
from gemmexp_kernels.formats import BLOCK, NAMED
from gemmexp_kernels.moe import reference
from gemmexp_kernels.moe.activation import ACTIVATIONS
from gemmexp_kernels.quantized import allocate
from gemmexp_kernels.quantizers import hopper
from gemmexp_kernels.splits import most_tiles

portable = pytest.importorskip("gemmexp_kernels.moe.portable")
FP8, POW2 = NAMED["e4m3/1x128/fp32"], NAMED["e5m2/1x128/pow2"]
VARIANTS = ACTIVATIONS | {"interleaved": replace(ACTIVATIONS["swiglu_clamped"], interleaved=True)}


@pytest.fixture(autouse=True)
def runs_triton(device, request):
    if device.type == "cpu":
        request.getfixturevalue("interpreter")
    if reason := backends.why_not("triton", device, FP8):
        pytest.skip(reason)
    torch.manual_seed(0)


def routed(device):
    """Of three experts, one has more than a block of rows and one has none. Some choices are dropped."""
    ids = torch.tensor([0] * 12 + [2, 2, -1, 3])[torch.randint(16, (24, 8))]
    routing = reference.route(ids.to(device), 3)
    assert routing.counts[0] > BLOCK and routing.counts.sum() < ids.numel()
    return routing, routing.counts.tolist(), int(routing.counts.sum())


def draw(device, *shape):
    return (4 * torch.randn(shape, device=device)).bfloat16()


def empty_columnwise(routing, width, format):
    return allocate((most_tiles(len(routing.tokens), 3, BLOCK), width, BLOCK), format, routing.counts.device)


@pytest.fixture
def assert_columnwise(assert_same):
    def check(copy, values, counts):
        expected = quantize_grouped(values, copy.format, counts, backend="reference")[1]
        for pair in zip(split_columnwise(copy, counts), split_columnwise(expected, counts), strict=True):
            assert_same(*pair)

    return check


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "dtype"),
    [(1, 1, 1, torch.int32), (50, 6, 9, torch.int64), (512, 8, 5, torch.int32), (700, 6, 40, torch.int64)],
)
def test_route(device, tokens, top_k, experts, dtype):
    ids = torch.randint(-2, experts + 2, (tokens, top_k), device=device, dtype=dtype)
    if dtype == torch.int64:
        ids[0, 0] = 2**32
    assert all(map(torch.equal, portable.route(ids, experts), reference.route(ids, experts)))


def test_route_with_several_chunks_to_a_program(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("gemmexp_kernels.moe.sort_kernels._MOST_SPANS", 7)
    ids = torch.randint(-1, 384, (530 if device.type == "cpu" else 20001, 8), device=device)
    assert all(map(torch.equal, portable.route(ids, 384), reference.route(ids, 384)))


@pytest.mark.parametrize(("format", "width"), [(FP8, 144), (POW2, 2100)])
def test_gather(device, assert_same, format, width):
    (routing, _, live), x = routed(device), draw(device, 24, width)
    values, codes = x.new_zeros(len(routing.tokens), width), allocate((len(routing.tokens), width), format, device)
    portable.gather(x, routing, values)
    portable.gather(x, routing, codes)
    assert torch.equal(values[:live], x[routing.tokens[:live]]) and not values[live:].any()
    assert_same(codes[:live], quantize(values[:live], format, backend="reference"))


def test_gather_columnwise(device, assert_columnwise):
    (routing, counts, live), x = routed(device), draw(device, 24, 80)
    portable.gather_columnwise(x, routing, copy := empty_columnwise(routing, 80, FP8))
    assert_columnwise(copy, x[routing.tokens[:live]], counts)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("format", [FP8, POW2])
def test_hoppers_quantizer_gathers(device, assert_same, assert_columnwise, format):
    if backends.capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    (routing, counts, live), x = routed(device), draw(device, 24, 208)
    rowwise, copy = allocate((len(routing.tokens), 208), format, device), empty_columnwise(routing, 208, format)
    assert hopper.filled("auto", x, rowwise, copy, routing.counts, routing.tokens)
    assert_same(rowwise[:live], quantize(x[routing.tokens[:live]], format, backend="reference"))
    assert_columnwise(copy, x[routing.tokens[:live]], counts)


@pytest.mark.parametrize("weighted", [False, True])
def test_combine(device, weighted):
    routing, _, live = routed(device)
    outputs, weights = draw(device, len(routing.tokens), 1040), torch.rand(24, 8, device=device)
    outputs[live:], weights[routing.rows < 0] = torch.nan, torch.nan
    call = outputs, routing, weights if weighted else None
    torch.testing.assert_close(portable.combine(*call), reference.combine(*call))


@pytest.mark.parametrize("name", VARIANTS)
def test_activation(device, assert_same, name):
    (routing, _, live), activation, width = routed(device), VARIANTS[name], 144 if name == "swiglu" else 48
    pre = draw(device, len(routing.tokens), activation.halves * width)
    pre[live:] = torch.nan
    found, expected = pre.new_empty(2, len(pre), width)
    portable.activate(pre, routing, activation, found)
    reference.activate(pre, routing, activation, expected)
    torch.testing.assert_close(found[:live], expected[:live])
    if name == "swiglu":
        portable.activate(pre, routing, activation, codes := allocate(found.shape, FP8, device))
        assert_same(codes[:live], quantize(found[:live], FP8, backend="reference"))


@pytest.mark.parametrize(("name", "width"), [("swiglu", 256), ("relu2", 48), ("geglu", 48), ("interleaved", 144)])
def test_activation_gradient(device, name, width):
    (routing, _, live), activation = routed(device), VARIANTS[name]
    pre, da = (draw(device, len(routing.tokens), halves * width) for halves in (activation.halves, 1))
    pre[live:], da[live:] = torch.nan, torch.nan
    call, results = (pre, da, torch.rand(24, 8, device=device), routing, activation), []
    for kernels in (reference, portable):
        dpre, weighted = torch.empty_like(pre), torch.empty_like(da)
        dots = kernels.activation_gradient(*call, dpre, weighted)
        results.append((dpre[:live], weighted[:live], dots))
    torch.testing.assert_close(results[1], results[0], rtol=1.6e-2, atol=2e-2)
