"""Narrow weights times wider activations: the formats, their packed layout, and the GEMMs."""

import dataclasses
import itertools
import pickle
import random

import pytest
import safetensors.torch
import torch

from gemmexp_kernels import Format, Packed, Recipe, gemm, grouped_gemm, prepack, quantize
from gemmexp_kernels.backends.hopper.arguments import Arguments
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.matmul import select
from gemmexp_kernels.quantized import decode
from gemmexp_kernels.spec import GemmSpec, layout_for

BF16, TOKENS, W4, ASYM = (NAMED[name] for name in ("bf16", "e4m3/row/fp32", "int4/1x128/bf16", "int4/1x128/bf16/asym"))
MXFP4 = Format("e2m1", (1, 32), "e8m0")
NARROW = [name for name, format in NAMED.items() if format.bits < 16]
OWN = [name for name, format in NAMED.items() if format.scheme in ("group", "mxfp4")]
PAIRS = [
    *((recipe.x.name, recipe.w.name) for recipe in map(Recipe.named, ("w4a16", "w4a16_asym", "w8a16", "w4afp8"))),
    *((recipe.x.name, recipe.w.name) for recipe in map(Recipe.named, ("mxfp4a16", "mxfp4afp8", "nvfp4a16", "fp8a16"))),
    *((recipe.x.name, recipe.w.name) for recipe in map(Recipe.named, ("mxfp8", "nvfp4", "s8s4"))),
    ("e5m2/tensor/fp32", "int4/row/fp16"),
    *(("bf16", w) for w in ("int4/1x32/bf16", "int4/1x64/fp16", "int4/row/fp32")),
    *(("bf16", w) for w in ("int4/1x32/fp16/asym", "int8/1x64/bf16/asym", "e4m3/128x128/fp32", "e5m2/tensor/fp32")),
    *(("fp16", w) for w in ("int4/1x64/fp16/asym", "int8/row/bf16/asym", "e2m1/1x32/e8m0", "e2m1/1x16/e4m3")),
    *(("fp16", w) for w in ("e4m3/row/fp32", "e4m3/1x32/e8m0", "int4/row/fp32")),
    ("e4m3/tensor/fp32", "int4/1x32/bf16"),
    ("e4m3/tensor/fp32", "e4m3/row/fp32"),
    ("e4m3/row/fp32", "e4m3/tensor/fp32"),
]


def exact(x, w):
    return x.dequantize().double() @ w.dequantize().double().T


def weights(dtype, *shape):
    """Rows of many sizes, one of zeros, and one with a single sign."""
    w = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2.0 ** (
        torch.arange(shape[-2])[:, None] % 9 - 6
    )
    w[..., 1, :], w[..., 2, :] = 0, w[..., 2, :].abs() + 1
    return w.to(dtype)


def test_known_answers(target):
    def run(values, format):
        x = torch.tensor([values], dtype=torch.bfloat16, device=target.device)
        return quantize(x, format, backend=target.backend)

    # A range of 15 gives a step of 1, and -3 lands on the least code, -8.
    q = run([-3, 12, 0, 4.5], ASYM)
    assert (q.scales.item(), q.zeros.item(), decode(q.codes, ASYM).tolist()) == (1, -5, [[-8, 7, -5, 0]])
    assert q.dequantize().tolist() == [[-3, 12, 0, 5]]
    q = run([15, -15, 1, 3], W4)
    assert (q.scales.item(), q.zeros, q.dequantize().tolist()) == (2, None, [[14, -16, 0, 4]])
    # From 7 on, the scale doubles.
    assert run([6.75, -2.5], MXFP4).dequantize().tolist() == [[6, -2]]
    assert run([7, -2.5], MXFP4).dequantize().tolist() == [[8, -2]]
    assert run([float("nan"), 1], MXFP4).dequantize().isnan().all() and run([float("nan"), 1], W4).scales.isnan().all()


@pytest.mark.parametrize("name", OWN)
def test_rounding_is_that_of_compressed_tensors(name):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams

    format = NAMED[name]
    w, width = (
        weights(torch.float16 if format.scale == "fp16" else torch.bfloat16, 40, 512),
        format.block_shape(1, 512)[1],
    )
    blocks = {"strategy": "channel"} if format.block == "row" else {"strategy": "group", "group_size": width}
    arguments = library.QuantizationArgs(num_bits=format.bits, symmetric=not format.zero_point, **blocks)
    if format == MXFP4:
        arguments = library.preset_name_to_scheme("MXFP4A16", ["Linear"]).weights
    groups = w.view(40, -1, width)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    ours = quantize(w, format)
    assert torch.equal(decode(ours.codes, format), library.quantize(w, scales, zeros, arguments).float())
    assert torch.equal(ours.scales.view(torch.float8_e8m0fnu).to(w.dtype) if format == MXFP4 else ours.scales, scales)
    assert ours.zeros is None or torch.equal(ours.zeros, zeros)


@pytest.mark.parametrize("name", [*OWN[::5], MXFP4.name])
def test_quantizers_agree_bit_for_bit(target, assert_same, name):
    w = weights(random.Random(name).choice([torch.bfloat16, torch.float16, torch.float32]), 2, 6, 266)
    for source in (w, w.mT.contiguous().mT):
        actual = quantize(source.to(target.device), NAMED[name], backend=target.backend)
        assert_same(actual, quantize(w, NAMED[name], backend="reference"))


@pytest.mark.parametrize("name", NARROW)
def test_packing_loses_nothing(assert_same, name):
    for shape in ((3, 131, 290), (16, 128), (5, 2)):
        w = quantize(weights(torch.bfloat16, *shape), NAMED[name])
        packed = prepack(w, BF16)
        assert isinstance(packed, Packed) and packed.shape == shape and prepack(packed) is packed
        assert_same(packed.unpack(), w)
        assert torch.equal(packed[None][0].dequantize(), w.dequantize())
    for empty in ((0, 256), (4, 0)):
        assert prepack(quantize(torch.ones(empty), NAMED[name]), BF16).dequantize().shape == empty


def test_the_layout_is_wgmmas_register_fragment():
    """Changing it needs a new layout number, as users have saved weights."""
    codes = torch.arange(16 * 128).view(16, 128) % 251
    w = dataclasses.replace(quantize(codes.float(), NAMED["int8/1x64/bf16"]), codes=codes.to(torch.int8))
    w.scales.copy_(torch.arange(32).view(16, 2))
    record, lane = prepack(w).codes.view(-1), 5
    rows, columns = [1, 1, 9, 9] * 2, [50, 51, 50, 51, 58, 59, 58, 59]
    assert record[512 + lane * 16 + 8 :][:8].tolist() == codes[rows, columns].tolist()
    assert record[2048:].view(torch.bfloat16)[4:8].tolist() == [2, 18, 3, 19]
    nibbles = torch.zeros(16, 64, dtype=torch.uint8)
    nibbles[9, 43 // 2] = 0x30
    w = dataclasses.replace(quantize(codes.float(), MXFP4), codes=nibbles)
    assert prepack(w).codes.view(-1)[:1024].view(torch.int32)[lane * 4 + 2] == 3 << 28


@pytest.mark.parametrize(("name", "stored"), [("s8s4", 0xD), ("w4afp8", 5)])
def test_the_layout_for_8_bit_activations(assert_same, name, stored):
    """-3 is in two's complement for int8, and in zigzag for FP8."""
    recipe, lane = Recipe.named(name), 5
    for shape in ((3, 131, 290), (5, 2)):
        w = quantize(weights(torch.bfloat16, *shape), recipe.w)
        packed = Packed.from_state_dict(prepack(w, recipe.x).state_dict())
        assert packed.layout == 2
        assert_same(packed.unpack(), w)
    nibbles = torch.zeros(16, 128, dtype=torch.uint8)
    nibbles[9, (96 + 16 + 4 + 2) // 2] = 0xD
    w = dataclasses.replace(quantize(torch.ones(16, 256), recipe.w), codes=nibbles)
    words = prepack(w, recipe.x).codes.view(-1)[:2048].view(torch.int32)
    assert words[128 + lane * 4 + 3] == stored << 20 and words.count_nonzero() == 1
    with pytest.raises(ValueError, match="prepacked for 8-bit activations"):
        gemm(quantize(torch.ones(1, 256), BF16), prepack(w, recipe.x))


@pytest.mark.parametrize("name", ["w4afp8", "s8s4", "fp8_rowwise"])
def test_weights_are_packed_anew_for_other_activations(name):
    recipe = Recipe.named(name)
    w = quantize(weights(torch.bfloat16, 20, 160), recipe.w)
    for before, now in itertools.permutations((recipe.x, BF16)):
        packed, x = prepack(prepack(w, before), now), quantize(weights(torch.bfloat16, 3, 160), now)
        assert getattr(packed, "layout", 0) == layout_for(now, recipe.w) and prepack(packed, now) is packed
        assert torch.equal(gemm(x, packed), gemm(x, w))


@pytest.mark.parametrize("activations", ["bf16", torch.bfloat16, Recipe.named("w4a16")])
def test_the_activations_are_given_as_a_format(activations):
    with pytest.raises(TypeError, match="activations must be a Format"):
        prepack(quantize(torch.ones(16, 128), W4), activations)


def test_int4_activations_take_weights_as_they_are_or_packed_for_int8(target):
    int4 = NAMED["int4/row/fp32"]
    x, w = (quantize(target.draw(name, 40, 288), int4, backend="reference") for name in "xw")
    assert prepack(w, int4) is w and isinstance(prepack(w), Packed)
    assert torch.equal(gemm(x, prepack(w), backend=target.backend), gemm(x, w, backend=target.backend))


def test_weights_that_tensor_cores_take_stay_as_they_are():
    for name in ("bf16", "fp8_block", "fp8_rowwise", "s8s8"):
        w = quantize(torch.ones(4, 32), Recipe.named(name).w)
        assert prepack(w) is prepack(w, Recipe.named(name).x) is w


@pytest.mark.parametrize("name", ["w4a16_asym", "nvfp4a16", "fp8a16"])
def test_packed_weights_are_saved_and_loaded(name, tmp_path):
    packed = prepack(quantize(weights(torch.bfloat16, 20, 160), Recipe.named(name).w), BF16)
    torch.save(packed.state_dict(), tmp_path / "w.pt")
    states = torch.load(tmp_path / "w.pt"), safetensors.torch.load(safetensors.torch.save(packed.state_dict()))
    for loaded in (*map(Packed.from_state_dict, states), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(loaded.dequantize(), packed.dequantize())
    for change, message in [
        ({"layout": torch.tensor(4)}, "packed in layout 4"),
        ({"size": torch.tensor([40, 160])}, "40 x 160 packed weights"),
        ({"format": torch.tensor([120])}, "format 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            Packed.from_state_dict(packed.state_dict() | change)


@pytest.mark.parametrize(("x_name", "w_name"), PAIRS)
def test_dense_and_grouped(target, assert_near, x_name, w_name):
    pick, on_gpu = random.Random(x_name + w_name), target.device.type == "cuda"
    target.require(NAMED[w_name])
    n, k = pick.choice([(584, 2880), (2120, 576)] if on_gpu else [(72, 160), (24, 288)])
    x = quantize(target.draw("x", 276 if on_gpu else 16, k), NAMED[x_name], backend="reference")
    w = quantize(target.draw("w", 3, n, k) / 16, NAMED[w_name], backend="reference")
    bias, splits = target.draw("bias", 3, n), [5, 0, x.shape[0] - 5]
    packed = prepack(w, x.format)
    options = {"backend": target.backend, "out_dtype": torch.float16 if x_name == "fp16" else torch.bfloat16}
    expected = torch.cat([exact(x[:5], w[0]) + bias[0], exact(x[5:], w[2]) + bias[2]])
    for each in [packed] if target.backend == "hopper" else [w]:
        assert_near(grouped_gemm(x, each, splits, bias=bias, **options), expected)
    assert_near(gemm(x[:3], packed[1], **options), exact(x[:3], w[1]))


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("name", ["w4a16_asym", "nvfp4a16", "w8a16", "w4afp8", "s8s4"])
def test_every_config_is_right(target, assert_near, name, quarter):
    recipe, pick, draw = Recipe.named(name), random.Random(quarter), target.draw
    layout = layout_for(recipe.x, recipe.w)
    for config in list(select.candidates(GemmSpec("dense", recipe.x, recipe.w, packed=layout)))[quarter::4]:
        splits, n, k = [pick.choice([0, 1, 17, 130, 700]) for _ in range(4)], pick.choice([584, 2120]), 4320
        x, w = quantize(draw("x", sum(splits) + 777, k), recipe.x), quantize(draw("w", 5, n, k), recipe.w)
        packed, splits = prepack(w, recipe.x), [*splits, 777]
        expected = grouped_gemm(x, w, splits, out_dtype=torch.float32, backend="reference")
        assert_near(grouped_gemm(x, packed, splits, config=config), expected)
        for m in (3, 128, 200, 777):
            assert_near(gemm(x[:m], packed[0], config=config), exact(x[:m], w[0]))


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["int4/1x32/bf16", "int4/1x128/bf16", "int4/1x64/bf16/asym"])
def test_each_int4_weight_is_rounded_once_at_any_scale(target, name):
    sizes = 2.0 ** torch.linspace(-70, 40, 64, device=target.device).round()[:, None]
    w = quantize(target.draw("w", 64, 256) * sizes.bfloat16(), NAMED[name], backend="reference")
    identity = quantize(torch.eye(256, dtype=torch.bfloat16, device=target.device), BF16)
    for config in ("hopper_64x16_swapped_2ctas", "hopper_128x128_swapped"):
        assert torch.equal(gemm(identity, prepack(w), config=config), w.dequantize().T.bfloat16())


def test_unpacked_weights_go_to_triton_and_packed_ones_need_no_tensor_map(launches):
    x, w = quantize(torch.ones(4, 256), BF16), quantize(torch.ones(48, 256), W4)
    with pytest.raises(ValueError, match="must be prepacked"):
        gemm(x, w, backend="hopper")
    spec = GemmSpec("dense", BF16, W4)
    assert select.ranked(spec, select.Problem(4, 48, 256), x.device)[0].backend == "triton"
    first, second = prepack(w), prepack(w)
    for packed in (first, second):
        gemm(x, packed)
        assert Arguments.from_buffer_copy(launches[-1].arguments).packed == packed.codes.data_ptr()


def test_under_torch_compile(device):
    def layer(x, w):
        return gemm(quantize(x, TOKENS), prepack(quantize(w, ASYM), TOKENS)), gemm(quantize(x, BF16), packed)

    x, w = torch.randn(5, 256, device=device).bfloat16(), torch.randn(40, 256, device=device).bfloat16()
    packed = prepack(quantize(w, NAMED["e2m1/1x16/e4m3"]))
    results = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, w)
    assert all(torch.equal(*pair) for pair in zip(results, layer(x, w), strict=True))


def test_bad_input_names_its_cause():
    def q(name):
        return quantize(torch.ones(16, 128), NAMED[name])

    for call, message in [
        (lambda: gemm(q(W4.name), q(W4.name)), "a format for weights"),
        (lambda: gemm(q("int8/row/fp32"), q(W4.name)), "needs activations in 16 bits, or in FP8"),
        (lambda: gemm(q(TOKENS.name), q(W4.name), fast_accumulation=True), "fast_accumulation"),
        (lambda: gemm(q(TOKENS.name), prepack(q(TOKENS.name), BF16)), "prepacked for 16-bit activations"),
        (lambda: gemm(prepack(q("e4m3/1x32/e8m0")), q("e4m3/1x32/e8m0")), "for weights only"),
        (lambda: prepack(q(W4.name), NAMED["int8/row/fp32"]), "needs activations in 16 bits, or in FP8"),
        (lambda: prepack(q(W4.name))[:8], "cannot be sliced"),
        (lambda: Format("int4", (1, 128)), "needs scale bf16 or fp16"),
        (lambda: Format("e4m3", "row", zero_point=True), "zero points are for"),
        (lambda: Recipe(BF16, W4, BF16), "takes no dy"),
        (lambda: dataclasses.replace(q(ASYM.name), zeros=None), "the zeros of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
