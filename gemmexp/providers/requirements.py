"""What several providers need of a machine or of a case, in the words of a row."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import ClassVar

import torch

from gemmexp.providers.base import Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, backends


class Peer(Provider):
    """On a library that may not be installed, and that has kernels only for some GPUs."""

    module: ClassVar[str]
    cure: ClassVar[str]
    """The library's name, and how to install it."""

    def version(self) -> str | None:
        return getattr(importlib.import_module(self.module), "__version__", None)

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = ", and ".join(filter(None, (self.missing_gpu(case, device), self.missing_library(case))))
        return f"needs {missing}" if missing else None

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        return lacks_gpu(device, (9, 0), or_more=False)

    def missing_library(self, case: Case) -> str | None:
        return None if importlib.util.find_spec(self.module) else self.cure

    def _unless_it_loads(self, load: Callable[[], object]) -> str | None:
        """For a library that can be there and yet not load, as under another torch than it was built for."""
        try:
            load()
        except (ImportError, AttributeError) as error:
            return f"{self.cure} ({error})"
        return None


def lacks_gpu(device: torch.device, least: tuple[int, int], or_more: bool = True) -> str | None:
    capability = backends.capability(device) or (0, 0)
    fits = capability >= least if or_more else capability == least
    return None if fits else "a GPU of compute capability {}.{}".format(*least) + " or more" * or_more


def why_no_triton(device: torch.device, format: Format) -> str | None:
    """Triton's interpreter can run on a CPU, but its times mean nothing."""
    return "needs an NVIDIA GPU" if device.type != "cuda" else backends.why_not("triton", device, format)


def why_not_alike(case: Case, library: str) -> str | None:
    x, w = case.recipe.x, case.recipe.w
    return None if x.scheme == w.scheme else f"the {library} adapter does not multiply {x.name} by {w.name}"


def why_not_multiples(case: Case, who: str, n: int, k: int) -> str | None:
    needed = f"N and K to be multiples of {n}" if n == k else f"N to be a multiple of {n}, and K of {k}"
    return f"{who} needs {needed}" if case.n % n or case.k % k else None


def cublas_scales_blocks() -> bool:
    """Block-scaled FP8 came with CUDA 12.9."""
    return tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
