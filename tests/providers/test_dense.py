"""The adapters of the gemm op."""

import sys
from dataclasses import replace

import pytest
import torch

from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.providers.blackwell import native_gemm, why_not_native
from gemmexp.providers.dense_peer import DensePeer
from gemmexp_kernels import Recipe, quantize
from gemmexp_kernels.quantized import DTYPES
from tests.providers import cases
from tests.providers.cases import make_case
from tests.providers.stand_ins.dense import NEW_SGLANG, OLD_SGLANG, w8a8_block_fp8_matmul_triton
from tests.providers.stand_ins.operands import install_module


class Blackwell(DensePeer):
    def why_not(self, case):
        return why_not_native(case)

    def dense_gemms(self, case, w, bias, out_dtype):
        return {"native": native_gemm(case, w, bias, out_dtype)}


def provider(name):
    return Blackwell() if name == "blackwell" else cases.provider(name)


def check(peer, case, size=1.0):
    """Every way of both variants gives the product of the dequantized operands. Returns the ways' names."""
    assert peer.why_not(case) is None
    generator, dtype, recipe = torch.Generator().manual_seed(0), DTYPES[case.out_dtype], case.recipe.formats

    def draw(rows, columns):
        """Of sizes that vary in both directions, so that a misplaced scale shows."""
        sizes = (1 + torch.arange(rows)[:, None] % 131 / 40) * (1 + torch.arange(columns) / 100)
        return (torch.randn(rows, columns, generator=generator) * sizes / 8).to(dtype)

    x, bias = draw(case.m, case.k) * size, draw(1, case.n)[0] * 8 if case.bias else None
    xq = quantize(x, recipe.x, backend="reference")
    w = quantize(draw(case.n, case.k) / 8, recipe.w, backend="reference")
    expected = xq.dequantize() @ w.dequantize().T + (0 if bias is None else bias)
    ways = peer.gemm_matmul(case, MatmulInputs(xq, w, bias, dtype))
    layers = peer.gemm_layer(replace(case, variant="layer"), LayerInputs(x, w, bias, recipe))
    for way in (*ways.values(), *layers.values()):
        if way.reload:
            way.reload()
        way.call()  # Delayed scaling takes its scale from the call before.
        y = way.unpack(way.call()) if way.unpack else way.call()
        assert (y.dtype, y.shape) == (dtype, expected.shape)
        assert (y - expected).norm() < (4e-2 if way.own_quantizer else 5e-3) * expected.norm()
    return list(ways)


SUPPORTED = {
    "humming": "fp8_block fp8_sub_channel fp8_rowwise fp8_tensor fp8_delayed fp8_tensor_e5m2 s8s4 s8s8"
    " w4a16 w4a16_asym w8a16 w4afp8 mxfp4a16 mxfp4afp8 nvfp4a16 fp8a16",
    "vllm": "fp8_block fp8_sub_channel fp8_rowwise fp8_tensor fp8_delayed s8s8"
    " w4a16 w4a16_asym w8a16 mxfp4a16 nvfp4a16 fp8a16 w4afp8",
    "flashinfer": "fp8_block fp8_sub_channel",
    "sgl_kernel": "fp8_block fp8_sub_channel fp8_rowwise s8s8",
    "sglang_triton": "fp8_block fp8_sub_channel",
    "torchao": "s8s4 s4s4",
    "blackwell": "mxfp8 nvfp4",
}


@pytest.mark.parametrize(("name", "recipe"), [(n, r) for n, recipes in SUPPORTED.items() for r in recipes.split()])
def test_gemm(name, recipe):
    peer = provider(name)
    check(peer, make_case(recipe, m=1))
    check(peer, make_case(recipe, m=8, bias=True))
    formats = Recipe.named(recipe)
    only_bf16 = name == "flashinfer" or "e5m2" in recipe or "bf16" in (formats.x.element, formats.w.scale)
    check(peer, make_case(recipe, m=133, bias=True, out_dtype="bf16" if only_bf16 else "fp16"))


@pytest.mark.parametrize("name", SUPPORTED)
def test_other_recipes_are_refused(name):
    peer, recipes = provider(name), "bf16 fp16 " + " ".join(SUPPORTED.values())
    assert {each for each in recipes.split() if not peer.why_not(make_case(each))} == set(SUPPORTED[name].split())


@pytest.mark.parametrize(
    ("name", "recipe", "n", "k"),
    [
        ("humming", "s8s4", 72, 48),
        ("vllm", "fp8_block", 576, 256),
        ("flashinfer", "fp8_block", 576, 256),
        ("sgl_kernel", "s8s8", 72, 48),
        ("sglang_triton", "fp8_block", 131, 200),
        ("torchao", "s4s4", 72, 96),
        ("blackwell", "mxfp8", 144, 160),
        ("blackwell", "nvfp4", 144, 96),
    ],
)
def test_ragged_shapes(name, recipe, n, k):
    check(provider(name), make_case(recipe, n=n, k=k))


@pytest.mark.parametrize(
    ("name", "recipe", "changes", "words"),
    [
        ("humming", "fp8_block", {"n": 576}, "multiples of 128"),
        ("humming", "s8s4", {"k": 40}, "K of 16"),
        ("humming", "s4s4", {}, "int4 activations"),
        ("humming", "w4a16", {"k": 576}, "K of 128"),
        ("torchao", "w4a16", {}, "does not multiply bf16 by int4/1x128"),
        ("deepgemm", "fp8a16", {}, "does not multiply bf16 by e4m3/row"),
        ("humming", "fp8_tensor_e5m2", {"out_dtype": "fp16"}, "bf16 only"),
        ("humming", "fp8_rowwise", {"fast": False}, "fast_accumulation=true"),
        ("vllm", "fp8_tensor", {"fast": False}, "fast_accumulation=true"),
        ("vllm", "s8s8", {"n": 72}, "multiples of 16"),
        ("vllm", "fp8_block", {"k": 192}, "K of 128"),
        ("vllm", "w4a16", {"k": 576}, "multiple of 64, and K of 128"),
        ("vllm", "mxfp4afp8", {}, "no weight-only kernel"),
        ("flashinfer", "fp8_block", {"n": 48}, "multiple of 64"),
        ("sgl_kernel", "fp8_rowwise", {"fast": False}, "fast_accumulation=true"),
        ("sgl_kernel", "fp8_block", {"n": 576}, "multiples of 128"),
        ("torchao", "s8s4", {"k": 48}, "K of 32"),
        ("blackwell", "nvfp4", {"k": 48}, "K of 32"),
    ],
)
def test_refusals(name, recipe, changes, words):
    assert words in provider(name).why_not(make_case(recipe, **changes))


def test_humming_tries_both_layouts_of_block_scales():
    assert check(provider("humming"), make_case("fp8_block")) == ["row_major", "m_major"]


def test_humming_does_not_overflow_fp16_before_it_scales():
    check(provider("humming"), make_case("fp8_rowwise", out_dtype="fp16"), size=1000)


def test_vllm_gets_unpadded_rows_only_if_it_takes_them(monkeypatch):
    assert check(provider("vllm"), make_case("fp8_block")) == ["cutlass", "unpadded"]
    monkeypatch.setattr(sys.modules["vllm"], "__version__", "0.9.2")
    assert check(provider("vllm"), make_case("fp8_block")) == ["cutlass"]


@pytest.mark.parametrize(
    ("recipe", "m", "others"),
    [("fp8_block", 24, ["own_quantizer", "decode"]), ("fp8_block", 25, ["own_quantizer"]), ("fp8_sub_channel", 1, [])],
)
def test_flashinfer_may_quantize_x_itself(recipe, m, others):
    case = replace(make_case(recipe, m=m), variant="layer")
    assert list(cases.admitted(provider("flashinfer"), case).ways) == ["deepgemm", *others]


def test_sglang_is_found_in_its_old_place(monkeypatch):
    monkeypatch.setitem(sys.modules, NEW_SGLANG, None)
    install_module(monkeypatch, OLD_SGLANG, w8a8_block_fp8_matmul_triton=w8a8_block_fp8_matmul_triton)
    assert check(provider("sglang_triton"), make_case("fp8_block")) == ["triton"]
