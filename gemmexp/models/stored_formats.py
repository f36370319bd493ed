"""The number format that a checkpoint's quantization config describes."""

import functools
import re
import reprlib
from dataclasses import dataclass, replace
from typing import Any

from gemmexp_kernels.formats import RECIPES, Format, Recipe

NVFP4_1D = "nvfp4_1d"
"""NVFP4 as it is served: unlike in training, a weight's scale covers 16 values of one row."""

_FP8_BLOCK = (128, 128)
_LAYOUTS = ("none", "gemm", "gptq", "gptq_v2")


@dataclass(frozen=True)
class Stored:
    """`name` is a recipe's, if `formats_of` knows it. `block` is the weights' rows and columns to a scale.

    With `static`, the checkpoint has fixed scales for the activations.
    """

    name: str
    method: str = ""
    block: tuple[int, int] | None = None
    static: bool = False

    @property
    def has_recipe(self) -> bool:
        return formats_of(self.name) is not None

    def __str__(self) -> str:
        return self.name if self.has_recipe or not self.method else f"{self.name} ({self.method})"


_MODELOPT = {
    "FP8": Stored("fp8_tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Stored("fp8_rowwise"),
    "FP8_PB": Stored("fp8_block", block=_FP8_BLOCK),
    "FP8_PB_WO": Stored("fp8_block", block=_FP8_BLOCK),
    "MXFP8": Stored("mxfp8", block=(1, 32)),
    "NVFP4": Stored(NVFP4_1D, block=(1, 16), static=True),
    "W4A16_NVFP4": Stored("nvfp4a16", "ModelOpt", (1, 16)),
    "W4A16_AWQ": Stored("w4a16", "ModelOpt", (1, 128)),
    "W4A8_AWQ": Stored("w4afp8", "ModelOpt", (1, 128)),
    "W8A16": Stored("w8a16_channel", "ModelOpt"),
}
_COMPRESSED = {
    ("float8 tensor", "float8 tensor"): "fp8_tensor",
    ("float8 channel", "float8 token"): "fp8_rowwise",
    ("float8 128x128", "float8 1x128"): "fp8_block",
    ("float8 1x32", "float8 1x32"): "mxfp8",
    ("float4 1x16", "float4 1x16"): NVFP4_1D,
    ("int8 channel", "int8 token"): "s8s8",
    ("int4 channel", "int8 token"): "s8s4",
    ("int4 channel", "int4 token"): "s4s4",
}
"""By the weights' and the activations' format."""
_WEIGHT_ONLY = {"int4": "w4a16", "int8": "w8a16", "float8": "fp8a16"}
_FP4_ONLY = {"float4 1x16": "nvfp4a16", "float4 1x32": "mxfp4a16"}
MXFP4 = Stored("mxfp4a16", "MXFP4", (1, 32))


@functools.cache
def formats_of(name: str) -> Recipe | None:
    """A weight-only recipe's name may go on with _asym, and with _g32, _channel, _tensor or _block for its scales."""
    if name == NVFP4_1D:
        return Recipe(RECIPES["nvfp4"].x, RECIPES["nvfp4"].x)
    parts = re.fullmatch(r"(w4a16|w8a16|w4afp8|fp8a16)(_asym)?(?:_(g\d+|channel|tensor|block))?", name)
    if name in RECIPES or not parts:
        return RECIPES.get(name)
    base, scales = RECIPES[parts[1]], parts[3] or ""
    blocks: dict[str, Any] = {"": base.w.block, "channel": "row", "tensor": "tensor", "block": _FP8_BLOCK}
    try:
        w = Format(base.w.element, blocks.get(scales) or (1, int(scales[1:])), base.w.scale, bool(parts[2]))
    except ValueError:
        return None
    return replace(base, w=w)


def _weight_only(base: str, symmetric: bool, block: tuple[int, int] | None, strategy: str, method: str) -> Stored:
    scales = strategy if not block else f"g{block[1]}" if block[0] == 1 else "{}x{}".format(*block)
    usual = "channel" if base == "fp8a16" else "g128"
    suffix = "" if scales == usual else "_block" if block == _FP8_BLOCK else f"_{scales}"
    return Stored(f"{base}{'' if symmetric else '_asym'}{suffix}", method, block)


def of_method(method: str, config: dict[str, Any]) -> Stored:
    """For a config that has one format for all the layers that it quantizes."""
    if method == "fp8":
        return _fp8(config)
    if method in ("awq", "gptq"):
        symmetric = config.get("sym", True) if method == "gptq" else not config.get("zero_point", True)
        bits, group = int(config.get("bits", config.get("w_bit", 4))), int(config.get("group_size") or 128)
        if (layout := str(config.get("version" if method == "awq" else "checkpoint_format")).lower()) not in _LAYOUTS:
            return Stored(_shown(layout), method.upper())
        return _weight_only(f"w{bits}a16", symmetric, (1, group) if group > 0 else None, "channel", method.upper())
    return {"fbgemm_fp8": Stored("fp8_rowwise"), "mxfp4": MXFP4}.get(method, Stored(_shown(method)))


def of_modelopt(algorithm: str) -> Stored:
    return _MODELOPT.get(algorithm.upper(), Stored(_shown(algorithm), "ModelOpt"))


def of_compressed_tensors(group: dict[str, Any]) -> Stored:
    weights, inputs = group["weights"], group.get("input_activations")
    kind, block = _kind(weights), _block(weights)
    element, method = kind.partition(" ")[0], "compressed-tensors"
    if not inputs and kind in _FP4_ONLY:
        return Stored(_FP4_ONLY[kind], method, block)
    scales = weights.get("symmetric", True), block, _shown(str(weights.get("strategy") or "tensor"))
    if not inputs:
        return _weight_only(_WEIGHT_ONLY.get(element, f"{element} weights"), *scales, method)
    if (element, _kind(inputs)) == ("int4", "float8 token"):
        return _weight_only("w4afp8", *scales, method)
    name = _COMPRESSED.get((kind, _kind(inputs)), f"{kind} weights with {_kind(inputs)} activations")
    return Stored(name, method, block, static=inputs.get("dynamic") is not True)


def _fp8(config: dict[str, Any]) -> Stored:
    if "e4m3" not in (element := str(config.get("fmt") or "e4m3")):
        return Stored(_shown(element), "FP8")
    if not (size := config.get("weight_block_size")):
        return Stored("fp8_tensor", static=config.get("activation_scheme") == "static")
    block = _pair(size)
    power_of_two = config.get("scale_fmt") == "ue8m0"
    names = {_FP8_BLOCK: "fp8_sub_channel" if power_of_two else "fp8_block", (1, 32): "mxfp8"}
    return Stored(names.get(block, "e4m3 in blocks of {}x{}".format(*block)), "FP8", block)


def _kind(format: dict[str, Any]) -> str:
    block = _block(format)
    scales = "{}x{}".format(*block) if block else _shown(str(format.get("strategy") or "tensor"))
    element = f"{_shown(str(format.get('type', 'int')))}{int(format.get('num_bits', 8))}"
    return f"{element} {scales}{'' if format.get('symmetric', True) else ' asymmetric'}"


def _block(format: dict[str, Any]) -> tuple[int, int] | None:
    if structure := format.get("block_structure"):
        return _pair(structure.split("x") if isinstance(structure, str) else structure)
    return (1, size) if (size := int(format.get("group_size") or 0)) > 0 else None


def _pair(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block cannot be {rows}x{columns}")
    return rows, columns


def _shown(text: str) -> str:
    return text if re.fullmatch(r"[\w.-]{1,40}", text) else reprlib.repr(text)
