"""How a stand-in reads what it is passed, and how it is put in the place of the real module."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

E4M3, HALVES = torch.float8_e4m3fn, (torch.bfloat16, torch.float16)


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


def install_module(monkeypatch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)
    return module
