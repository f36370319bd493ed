"""Each peer's adapter against a stand-in, which demands the peer's layouts and multiplies what it was passed."""

import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import yaml
from hydra.utils import instantiate

from gemmexp.config.recipe import RecipeConfig
from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.planning.case import Case
from gemmexp.providers.blackwell import native_product, why_not_native
from gemmexp.providers.dense_peer import DensePeer
from gemmexp_kernels import backends, quantize
from gemmexp_kernels.quantized import DTYPES

CONF = Path(__file__).parents[2] / "conf"
CPU, E4M3, HALVES = torch.device("cpu"), torch.float8_e4m3fn, (torch.bfloat16, torch.float16)
PACKAGES = {
    "humming": "humming",
    "vllm": "vllm",
    "sgl_kernel": "sgl_kernel",
    "sglang_triton": "sglang",
    "torchao": "torchao",
}
NEW_SGLANG, OLD_SGLANG = "sglang.kernels.ops.gemm.fp8_kernel", "sglang.srt.layers.quantization.fp8_kernel"


def dense(tensor, dtype, *shape):
    assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (dtype, shape, True)
    return tensor


def blocks(codes, scales, rows):
    """The values of codes that share a scale over `rows` x 128."""
    assert scales.dtype == torch.float32
    assert scales.shape == (-(-len(codes) // rows), -(-codes.shape[1] // 128))
    return codes.float() * scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[: len(codes), : codes.shape[1]]


def fields(packed, bits):
    """Unsigned fields of each word, from the lowest bits up."""
    shifts = torch.arange(0, 8 * packed.element_size(), bits)
    return (packed.long()[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def finish(y, bias, dtype):
    assert dtype in HALVES
    return (y if bias is None else y + dense(bias, dtype, y.shape[1])).to(dtype)


class HummingLayer:
    def __init__(
        self,
        shape_n,
        shape_k,
        weight_config,
        input_config=None,
        pad_n_to_multiple=1,
        pad_k_to_multiple=1,
        num_experts=None,
        has_bias=False,
        torch_dtype=None,
    ):
        assert shape_n % 8 == shape_k % 16 == 0
        assert (shape_n + -shape_n % pad_n_to_multiple) % 64 == (shape_k + -shape_k % pad_k_to_multiple) % 64 == 0
        self.n, self.k, self.w, self.x = shape_n, shape_k, weight_config, input_config
        self.has_bias, self.dtype, self.humming_config = has_bias, torch_dtype, None

    def to(self, device):
        return self

    def load_from_tensors(self, tensors, prefix=""):
        tensors, kind, n, k = dict(tensors), self.w["dtype"], self.n, self.k
        bits = 4 if kind == "int4" else 8
        words = dense(tensors.pop("weight"), torch.int32, n, k * bits // 32)
        self.values = fields(words, bits) - 2 ** (bits - 1) if "int" in kind else words.view(DTYPES[kind[-4:]])
        self.values, scales, self.last_scales = self.values.float(), tensors.pop("weight_scale"), 1
        if "group_size" in self.w:
            assert (self.w["group_size"], self.w["group_size_n"], self.x["group_size"]) == (128, 128, 128)
            assert scales.shape == (n // 128, k // 128)
            self.values = blocks(self.values, scales, 128)
        elif self.w.get("scale_type") == "tensor":
            self.values *= dense(scales, torch.float32, 1)
        else:
            self.last_scales = dense(scales, self.dtype, n, 1).T
        if self.w.get("scale_2_type") == "tensor":
            self.values *= dense(tensors.pop("weight_scale_2"), torch.float32, 1)
        self.bias = tensors.pop("bias") if self.has_bias else None
        assert not tensors

    def transform(self):
        self.humming_config = self

    def __call__(self, inputs, *, input_scale, compute_config, tuning_config):
        m, m_major = len(inputs), json.loads(compute_config)["use_m_major_input_scale"]
        [(low, high, tuning)] = json.loads(tuning_config)
        assert low < m <= high
        assert tuning == {"block_shape": [8 if m <= 8 else 64, 128, 128], "use_tma_as": m_major}
        x = dense(inputs, DTYPES[self.x["dtype"].removeprefix("float8")], m, self.k).float()
        if m_major:
            x = blocks(x, dense(input_scale, torch.float32, self.k // 128, m + -m % 4).T[:m], 1)
        elif "group_size" in self.x:
            x = blocks(x, dense(input_scale, torch.float32, m, self.k // 128), 1)
        else:
            x *= dense(input_scale, torch.float32, *((1,) if self.x.get("quant_mode") == "static_tensor" else (m, 1)))
        # Humming rounds the sum before it applies the scales of the weights' rows.
        return finish((x @ self.values.T).to(self.dtype).float() * self.last_scales, self.bias, self.dtype)


def get_heuristics_config(layer_config, shape_m=None, use_m_major_input_scale=False):
    assert isinstance(layer_config, HummingLayer) and shape_m is None
    return [
        [low, high, {"block_shape": (rows, 128, 128), "use_tma_as": use_m_major_input_scale}]
        for low, high, rows in ((0, 8, 8), (8, 1 << 30, 64))
    ]


def cutlass_blocks(a, b, scale_a, scale_b, out_dtype):
    (m, k), n = a.shape, b.shape[1]
    x = blocks(dense(a, E4M3, m, k), dense(scale_a.T, torch.float32, k // 128, m).T, 1)
    w = blocks(dense(b.T, E4M3, n, k), dense(scale_b.T, torch.float32, -(-n // 128), k // 128), 128)
    return finish(x @ w.T, None, out_dtype)


def cutlass_rows(a, b, scale_a, scale_b, out_dtype, bias, dtype):
    (m, k), n = a.shape, b.shape[1]
    assert k % 16 == n % 8 == 0
    assert all(scales.dtype == torch.float32 and scales.is_contiguous() for scales in (scale_a, scale_b))
    y = dense(a, dtype, m, k).float() @ dense(b.T, dtype, n, k).float().T
    return finish(y * scale_a.view(-1, 1) * scale_b.view(-1), bias, out_dtype)


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    assert a.dtype in (E4M3, torch.int8) and b.shape[0] % 16 == b.shape[1] % 16 == 0
    if scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1]):
        return cutlass_rows(a, b, scale_a, scale_b, out_dtype, bias, a.dtype)
    assert bias is None
    assert len(a) % 4 == 0 or sys.modules["vllm"].__version__ == "0.35.0"
    return cutlass_blocks(a, b, scale_a, scale_b, out_dtype)


def fp8_blockwise_scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype):
    assert len(mat_a) % 4 == mat_b.shape[1] % 128 == 0
    return cutlass_blocks(mat_a, mat_b, scales_a, scales_b, out_dtype)


def sgl_rows(dtype):
    def scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias=None):
        assert (scales_a.numel(), scales_b.numel()) == (len(mat_a), mat_b.shape[1])
        return cutlass_rows(mat_a, mat_b, scales_a, scales_b, out_dtype, bias, dtype)

    return scaled_mm


def w8a8_block_fp8_matmul_triton(A, B, As, Bs, block_size, output_dtype=torch.float16):
    assert block_size == [128, 128]
    x, w = dense(A, E4M3, *A.shape), dense(B, E4M3, len(B), A.shape[1])
    return finish(blocks(x, As, 1) @ blocks(w, Bs, 128).T, None, output_dtype)


def torchao_linear(bits):
    def values(codes, scales, bits):
        unsigned = fields(dense(codes, torch.int8, *codes.shape), bits)
        return (unsigned - (unsigned >> bits - 1 << bits)) * dense(scales, torch.float32, len(codes))[:, None]

    def linear(input, input_scale, weight, weight_scale, bias=None, out_dtype=None):
        assert len(weight) % 8 == weight.shape[1] % 16 == 0
        return finish(values(input, input_scale, bits) @ values(weight, weight_scale, 4).T, bias, out_dtype)

    return linear


def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a=None, swizzle_b=None, bias=None, output_dtype=None):
    """PyTorch's own checks of a call, then the product. The scales are found by cuBLASLt's formula for offsets."""
    numbers = [[each.value for each in enums] for enums in (recipe_a, recipe_b, swizzle_a, swizzle_b)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._meta_registrations, "device_hint", lambda tensor: "cuda")
        torch._meta_registrations._check_scaled_mm_sizes_v2(
            a, b, scale_a, numbers[0], scale_b, numbers[1], bias, output_dtype, *numbers[2:]
        )

    def values(codes, scales):
        if codes.dtype == torch.float4_e2m1fn_x2:
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            codes, width = torch.cat([sizes, -sizes])[fields(codes.view(torch.uint8), 4)] * scales[1], 16
        else:
            codes, width = dense(codes, E4M3, *codes.shape).float(), 32
        row, column = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // width
        tile = row // 128 * -(-codes.shape[1] // (4 * width)) + column // 4
        assert scales[0].is_contiguous()
        return codes * scales[0].float().view(-1)[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]

    return finish(values(a, scale_a) @ values(b.T, scale_b).T, bias, output_dtype)


class Blackwell(DensePeer):
    def why_not(self, case):
        return why_not_native(case)

    def dense_products(self, case, w, bias, out_dtype):
        return {"native": native_product(case, w, bias, out_dtype)}


def install(monkeypatch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for package in PACKAGES.values():
        install(monkeypatch, package, __version__="0.35.0")
    install(monkeypatch, "humming.layer", HummingLayer=HummingLayer)
    install(monkeypatch, "humming.tune", get_heuristics_config=get_heuristics_config)
    install(monkeypatch, "vllm._custom_ops", cutlass_scaled_mm=cutlass_scaled_mm)
    vars(sys.modules["sgl_kernel"]).update(
        fp8_blockwise_scaled_mm=fp8_blockwise_scaled_mm,
        fp8_scaled_mm=sgl_rows(E4M3),
        int8_scaled_mm=sgl_rows(torch.int8),
    )
    install(monkeypatch, NEW_SGLANG, w8a8_block_fp8_matmul_triton=w8a8_block_fp8_matmul_triton)
    linears = {f"rowwise_scaled_linear_cutlass_s{bits}s4": torchao_linear(bits) for bits in (8, 4)}
    install(monkeypatch, "torchao.ops", **linears)
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)


def provider(name):
    if name == "blackwell":
        return Blackwell()
    return instantiate(yaml.safe_load((CONF / "provider" / f"{name}.yaml").read_text())[name])


def make_case(recipe, m=5, n=256, k=384, fast=True, **others):
    config = yaml.safe_load((CONF / "recipe" / f"{recipe}.yaml").read_text())
    if "fast_accumulation" in config:
        config["fast_accumulation"] = fast
    return Case(op="gemm", variant="matmul", m=m, n=n, k=k, recipe=RecipeConfig(**config), **others)


def check(peer, case, size=1.0):
    """Every way of both variants gives the dequantized product. Returns the ways' names."""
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
        y = way.unpack(way.call())
        assert (y.dtype, y.shape) == (dtype, expected.shape)
        assert (y - expected).norm() < 5e-3 * expected.norm()
    return list(ways)


SUPPORTED = {
    "humming": "fp8_block fp8_sub_channel fp8_rowwise fp8_tensor fp8_delayed fp8_tensor_e5m2 s8s4 s8s8",
    "vllm": "fp8_block fp8_sub_channel fp8_rowwise fp8_tensor fp8_delayed s8s8",
    "sgl_kernel": "fp8_block fp8_sub_channel fp8_rowwise s8s8",
    "sglang_triton": "fp8_block fp8_sub_channel",
    "torchao": "s8s4 s4s4",
    "blackwell": "mxfp8 nvfp4",
}


@pytest.mark.parametrize(("name", "recipe"), [(n, r) for n, recipes in SUPPORTED.items() for r in recipes.split()])
def test_product(name, recipe):
    peer = provider(name)
    check(peer, make_case(recipe, m=1))
    check(peer, make_case(recipe, m=8, bias=True))
    check(peer, make_case(recipe, m=133, bias=True, out_dtype="bf16" if "e5m2" in recipe else "fp16"))


@pytest.mark.parametrize("name", SUPPORTED)
def test_other_recipes_are_refused(name):
    peer, recipes = provider(name), "bf16 fp16 " + " ".join(SUPPORTED.values())
    assert {each for each in recipes.split() if not peer.why_not(make_case(each))} == set(SUPPORTED[name].split())


@pytest.mark.parametrize(
    ("name", "recipe", "n", "k"),
    [
        ("humming", "s8s4", 72, 48),
        ("vllm", "fp8_block", 576, 256),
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
        ("humming", "fp8_tensor_e5m2", {"out_dtype": "fp16"}, "bf16 only"),
        ("humming", "fp8_rowwise", {"fast": False}, "fast_accumulation=true"),
        ("vllm", "fp8_tensor", {"fast": False}, "fast_accumulation=true"),
        ("vllm", "s8s8", {"n": 72}, "multiple of 16"),
        ("vllm", "fp8_block", {"k": 192}, "K of 128"),
        ("sgl_kernel", "fp8_rowwise", {"fast": False}, "fast_accumulation=true"),
        ("sgl_kernel", "fp8_block", {"n": 576}, "multiple of 128"),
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


def test_sglang_is_found_in_its_old_place(monkeypatch):
    monkeypatch.setitem(sys.modules, NEW_SGLANG, None)
    install(monkeypatch, OLD_SGLANG, w8a8_block_fp8_matmul_triton=w8a8_block_fp8_matmul_triton)
    assert check(provider("sglang_triton"), make_case("fp8_block")) == ["triton"]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_missing_peer_says_how_to_install_it(name, monkeypatch):
    for module in [each for each in sys.modules if each.split(".")[0] == PACKAGES[name]]:
        monkeypatch.setitem(sys.modules, module, None)
    reason = provider(name).why_unavailable(make_case("fp8_block"), CPU)
    assert "pip install" in reason and "compute capability" in reason


@pytest.mark.parametrize("name", ["humming", "vllm", "sgl_kernel", "sglang_triton"])
def test_an_installed_peer_is_available_on_hopper(name, monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
    assert provider(name).why_unavailable(make_case("fp8_block"), CPU) is None
    assert provider(name).version() == "0.35.0"


def test_sgl_kernel_without_its_block_product_still_has_the_others(monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
    monkeypatch.delattr(sys.modules["sgl_kernel"], "fp8_blockwise_scaled_mm")
    assert "fp8_blockwise_scaled_mm" in provider("sgl_kernel").why_unavailable(make_case("fp8_block"), CPU)
    assert provider("sgl_kernel").why_unavailable(make_case("s8s8"), CPU) is None


def test_torchao_needs_ampere_and_its_compiled_kernels(monkeypatch):
    peer, case, name = provider("torchao"), make_case("s8s4"), "rowwise_scaled_linear_cutlass_s8s4"
    if hasattr(torch.ops.torchao, name):
        pytest.skip("the real torchao has declared its operators")
    monkeypatch.setattr(backends, "capability", lambda device: (8, 0))
    with torch.library._scoped_library("torchao", "FRAGMENT") as library:
        library.define(f"{name}(Tensor input) -> Tensor")
        assert "compiled for this torch" in peer.why_unavailable(case, CPU)
        library.impl(name, torch.clone, "CUDA")
        assert peer.why_unavailable(case, CPU) is None
        monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
        assert peer.why_unavailable(case, CPU) == "needs a GPU of compute capability 8.x"
