"""The base class of everything that can be measured."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gemmexp.spec.case import Case


@dataclass(frozen=True)
class Prepared:
    """A call to time, for a provider that has more to say about it. Only `call` is timed."""

    call: Callable[..., Any]
    reload: Callable[[], object] | None = None
    """Copies the activations into the provider's own layout again. It runs before the first call too."""
    unpack: Callable[[Any], Any] | None = None
    """Turns what `call` returns, such as padded rows, into the variant's result."""
    emulated: bool = False
    """The arithmetic is not done in the recipe's formats."""
    own_quantizer: bool = False
    """The call rounds in its own way, so it is judged by its distance from the unquantized result."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """JSON values for the row's `extra` column."""


class Provider:
    """Has one method for each variant that it supports, named OP_VARIANT: `grouped_fwd(self, case, inputs)`.

    A method prepares, untimed, and returns the call to time: a callable or a `Prepared`. It may return a dict of
    several by name; all are checked, and the fastest is kept. docs/providers.md lists each variant's inputs.
    """

    tunes_by_timing: bool = False
    """It picks kernels by timing them and stores its choice, so it must not be compiled ahead on a shared GPU."""

    def version(self) -> str | None:
        """By default a hash of the class's source file, so that rows from before and after an edit differ."""
        return _source_hash(type(self).__module__)

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        """A reason why this machine cannot run the provider, with the cure if there is one."""
        return None

    def why_not(self, case: Case) -> str | None:
        """A reason why the provider does not support this case."""
        return None


@functools.cache
def _source_hash(module: str) -> str | None:
    """Read once, since a worker goes on running the code that it imported."""
    try:
        source = Path(inspect.getfile(sys.modules[module])).read_bytes()
    except (KeyError, OSError, TypeError):
        return None
    return f"source-{hashlib.sha256(source).hexdigest()[:8]}"
