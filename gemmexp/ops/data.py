"""The values of a case's 16-bit tensors."""

import itertools
import zlib
from dataclasses import dataclass, field

import torch

from gemmexp.models.capture import SAMPLE_MARK

PROBE = "probe"
"""Signed data whose magnitudes differ from block to block, on which a misplaced scale cannot pass."""

_OUTLIER_SHARE, _OUTLIER_SIZE = 0.005, 50.0
_TILE = 128
_MOST_KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class Source:
    """A tensor's values depend only on these fields, its name and its shape."""

    data: str
    seed: int
    dtype: torch.dtype
    device: torch.device
    _fits: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    _kept: dict[object, torch.Tensor] = field(default_factory=dict, init=False, compare=False)

    def draw(self, name: str, *shape: int, size: float = 1.0) -> torch.Tensor:
        """[..., rows, columns] whose typical magnitude is `size`, in memory of its own."""
        if (key := (name, shape, size)) not in self._kept:
            tensor = self._drawn(name, shape, size)
            if tensor.nbytes > _MOST_KEPT_BYTES:
                return tensor
            self._kept[key] = tensor
        return self._kept[key].clone()

    def forget(self) -> None:
        """Frees what `draw` keeps so as not to draw it again."""
        self._kept.clear()

    def _drawn(self, name: str, shape: tuple[int, ...], size: float) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        if self._file is not None and name in ("x", "w"):
            real = _read(self._file, name)
            self._fits[name] = _fit(name, tuple(real.shape), shape)
            experts = real.reshape(-1, *real.shape[-2:])
            for index, matrix in enumerate(tensor.view(-1, *shape[-2:])):
                matrix.copy_(_fitted(experts[index % len(experts)].to(self.device), *shape[-2:]))
            return tensor
        for matrix in tensor.view(-1, *shape[-2:]):
            matrix.copy_(self._matrix(name, matrix.shape, generator).mul_(size if self._file is None else 1))
        return tensor

    @property
    def notes(self) -> dict[str, str]:
        """For a row's `extra`: how the real tensors drawn so far were made to fit."""
        fits = "; ".join(fit for _, fit in sorted(self._fits.items(), reverse=True) if fit)
        return {"timing_data_fit" if SAMPLE_MARK in self.data else "data_fit": fits} if fits else {}

    @property
    def _file(self) -> str | None:
        """Real data is named PATH#HASH."""
        return self.data.rpartition("#")[0] or None

    def _matrix(self, name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
        def uniform(rows: int, columns: int) -> torch.Tensor:
            return torch.empty(rows, columns, device=self.device).uniform_(-1, 1, generator=generator)

        rows, columns = shape
        if self.data == "zeros":
            return torch.zeros(shape, device=self.device)
        if self.data == "uniform":
            return uniform(rows, columns)
        values = torch.randn(shape, device=self.device, generator=generator)
        if self.data == "outliers" and name != "w":
            # As in language models, a few channels of the activations are far larger than the rest.
            channels = uniform(1, columns).topk(max(1, round(columns * _OUTLIER_SHARE))).indices[0]
            values[:, channels] *= _OUTLIER_SIZE
        elif self.data == PROBE:
            tiles = torch.exp2(3 * uniform(-(-rows // _TILE), -(-columns // _TILE)))
            values *= tiles.repeat_interleave(_TILE, 1)[:, :columns].repeat_interleave(_TILE, 0)[:rows]
            values.mul_(torch.exp2(uniform(rows, 1))).mul_(torch.exp2(uniform(1, columns)))
        return values


def _read(path: str, name: str) -> torch.Tensor:
    from safetensors import safe_open

    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)


def _fit(name: str, real: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """Empty if the tensor is used as it is."""
    sizes = list(itertools.zip_longest(reversed(real), reversed(wanted), fillvalue=1))
    changes = ["tiled"] * any(have < need for have, need in sizes) + ["cropped"] * any(a > b for a, b in sizes)
    return f"{name} {list(real)} was {' and '.join(changes)} to {list(wanted)}" if changes else ""


def _fitted(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Cropped, or repeated."""
    matrix = matrix[:rows, :columns].float()
    return matrix.repeat(-(-rows // len(matrix)), -(-columns // matrix.shape[1]))[:rows, :columns]
