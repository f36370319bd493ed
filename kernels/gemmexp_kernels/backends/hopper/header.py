"""The CUDA text that is generated for a kernel's config.cuh."""

from collections.abc import Mapping

from gemmexp_kernels.formats import Element

INTEGERS = ("int8", "int4")
_PTX_TYPES = {"fp16": "f16", "int8": "s8", "int4": "s8"}


def header_of(name: str, constants: Mapping[str, float | str | None]) -> str:
    """A string, or None, names a `Type`."""
    lines = (f"constexpr auto {constant.upper()} = {_literal(value)};" for constant, value in constants.items())
    return "\n".join(('#pragma once\n#include "numbers.cuh"', f"#define KERNEL_NAME {name}", *lines, ""))


def wgmma(n: int, a: Element, b: Element, transposed: tuple[bool, bool], from_registers: bool) -> str:
    """The function that issues one wgmma of n columns. Inline PTX names each accumulator register."""
    count, integer, is_16_bit = n // 2, b in INTEGERS, b in ("bf16", "fp16")
    types = ".".join(("s32" if integer else "f32", *(_PTX_TYPES.get(name, name) for name in (a, b))))
    flags = transposed[from_registers:] if is_16_bit else ()
    options = "" if integer else ", 1, 1" + "".join(f", {each:d}" for each in flags)
    outputs = ", ".join(f'"+{"r" if integer else "f"}"(d[{i}])' for i in range(count))
    a_type, a_operand, a_inputs = "u64", f"%{count + 2}", '"l"(a)'
    if from_registers:
        a_type, a_operand = "u32*", _registers(count + 2, 4)
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    return (
        f"template <> DEVICE void wgmma<{n}>(Acc* d, {a_type} a, u64 b, int add) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "\n'
        f'    "wgmma.mma_async.sync.aligned.m64n{n}k{16 if is_16_bit else 32}.{types} "\n'
        f'    "{_registers(0, count)}, {a_operand}, %{count}, p{options};}}"\n'
        f'    : {outputs} : "l"(b), "r"(add), {a_inputs});\n'
        "}"
    )


def _literal(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value!r}f"
    return str(value).lower() if isinstance(value, int) else f"Type::{str(value).upper()}"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"
