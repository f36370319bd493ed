"""The number format that a checkpoint's quantization config describes."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from gemmexp_kernels.formats import RECIPES

NVFP4_1D = "nvfp4_1d"
"""NVFP4 as it is served: unlike in training, a weight's scale covers 16 values of one row."""

_FP8_BLOCK = (128, 128)


@dataclass(frozen=True)
class Stored:
    """`name` is a recipe's, where there is one for the format. `block` is the weights' rows and columns to a scale.

    With `static`, the checkpoint has fixed scales for the activations.
    """

    name: str
    method: str = ""
    block: tuple[int, int] | None = None
    static: bool = False

    @property
    def has_recipe(self) -> bool:
        return self.name in (*RECIPES, NVFP4_1D)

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
    "W8A16": Stored("w8a16", "ModelOpt"),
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
_WEIGHT_ONLY = {"int4": "w4a16", "int8": "w8a16", "float8": "fp8a16", "float4 1x16": "nvfp4a16", "float4": "mxfp4a16"}
MXFP4 = Stored("mxfp4a16", "MXFP4", (1, 32))


def of_method(method: str, config: dict[str, Any]) -> Stored:
    """For a config that has one format for all the layers that it quantizes."""
    if method == "fp8":
        return _fp8(config)
    if method in ("awq", "gptq"):
        symmetric = config.get("sym", True) if method == "gptq" else not config.get("zero_point", True)
        bits, group = int(config.get("bits", config.get("w_bit", 4))), int(config.get("group_size") or 128)
        return Stored(f"w{bits}a16{'' if symmetric else '_asym'}", method.upper(), (1, group) if group > 0 else None)
    return {"fbgemm_fp8": Stored("fp8_rowwise"), "mxfp4": MXFP4}.get(method, Stored(_shown(method)))


def of_modelopt(algorithm: str) -> Stored:
    return _MODELOPT.get(algorithm.upper(), Stored(_shown(algorithm), "ModelOpt"))


def of_compressed_tensors(group: dict[str, Any]) -> Stored:
    weights, inputs = group["weights"], group.get("input_activations")
    kind, block = _kind(weights), _block(weights)
    element = kind.partition(" ")[0]
    if not inputs:
        name = _WEIGHT_ONLY.get(kind) or _WEIGHT_ONLY.get(element) or f"{element} weights"
        return Stored(name + "_asym" * kind.endswith("asymmetric"), "compressed-tensors", block)
    other = "w4afp8" if (element, _kind(inputs)[:6]) == ("int4", "float8") else None
    name = _COMPRESSED.get((kind, _kind(inputs))) or other or f"{kind} weights with {_kind(inputs)} activations"
    return Stored(name, "compressed-tensors", block, static=inputs.get("dynamic") is not True)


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
