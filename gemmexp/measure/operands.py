"""A workload's inputs, with the copies needed to perturb them, restore them and tell if they were written to."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from gemmexp.ops.workload import Workload, Wrong

_PERTURBING_FACTOR = -0.3
_SCALES = (".scales", ".tensor_scale", ".zeros")


class Operands:
    def __init__(self, workload: Workload) -> None:
        self.inputs = workload.make_inputs()
        # A provider can reshape a tensor in place, or point it elsewhere. These views stay as they are.
        self._views = {name: (tensor, tensor.detach()) for name, tensor in _tensors(self.inputs)}
        self._live = {name: view for name, (_, view) in self._views.items() if name not in workload.accumulators}
        self._real = {name: tensor.clone() for name, tensor in self._live.items()}
        perturbed = dict(_tensors(workload.make_inputs(_PERTURBING_FACTOR)))
        self._perturbed = {
            name: perturbed[name] for name, real in self._real.items() if not _same(perturbed[name], real)
        }
        self._scrambles = 0

    @property
    def activation_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._perturbed.values())

    @property
    def activations(self) -> list[torch.Tensor]:
        """Their values or codes, without their scales."""
        return [self._live[name] for name in self._perturbed if not name.endswith(_SCALES)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in _tensors(self.inputs))

    def perturb(self) -> None:
        """Gives the activations other values, in place."""
        self._fill(self._perturbed)

    def scramble(self) -> None:
        """Gives them values that they have not had, and for which no result is known."""
        self._scrambles += 1
        for name in self._perturbed:
            if self._real[name].ndim:
                _bits(self._live[name]).copy_(_bits(self._real[name]).roll(self._scrambles, -1))

    def reveal(self) -> None:
        """Undoes `perturb` or `scramble`, and nothing else that has happened since."""
        self._fill({name: self._real[name] for name in self._perturbed})

    def restore(self) -> None:
        for name in self._moved():
            tensor, view = self._views[name]
            tensor.data = view
        self._fill(self._real)

    def modified(self) -> list[str]:
        """The inputs that no longer have their values or their layout."""
        return self._moved() or [name for name, view in self._live.items() if not _same(view, self._real[name])]

    def require_intact(self, values: bool = True) -> None:
        """Restores them and raises Wrong, if need be. Without `values` it checks only layouts, and reads nothing."""
        if modified := self.modified() if values else self._moved():
            self.restore()
            raise Wrong(f"it modified its inputs: {', '.join(modified)}")

    def _moved(self) -> list[str]:
        return [name for name, (tensor, view) in self._views.items() if _layout(tensor) != _layout(view)]

    def _fill(self, values: dict[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self._live[name].copy_(value)


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if a.shape != b.shape:
        return False
    if all(x.is_contiguous() and x.numel() % 8 == x.storage_offset() % 8 == 0 < x.numel() for x in (a, b)):
        # Long words are compared several times as fast as bytes.
        a, b = (x.detach().view(-1).view(torch.int64) for x in (a, b))
    return torch.equal(_bits(a), _bits(b))


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
