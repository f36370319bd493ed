"""The base class of everything that can be measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import JsonValue

from gemmexp.providers.versions import source_version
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
    """JSON values for the row's `extra` column. They are read once the call has run."""


class Provider:
    """Has one method for each variant that it supports, named OP_VARIANT: `grouped_fwd(self, case, inputs)`.

    A method prepares, untimed, and returns the call to time: a callable or a `Prepared`. It may return a dict of
    several by name; all are checked, and the fastest is kept. docs/providers.md lists each variant's inputs.
    """

    tunes_by_timing: bool = False
    """It picks kernels by timing them and stores its choice, so it must not be compiled ahead on a shared GPU."""

    def version(self) -> str | None:
        """By default a hash of the class's source file and of the user's modules that it imports."""
        return source_version(type(self).__module__)

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        """A reason why this machine cannot run the provider, with the cure if there is one."""
        return None

    def why_not(self, case: Case) -> str | None:
        """A reason why the provider does not support this case."""
        return None

    def option_values(self, option: str, case: Case, device: torch.device) -> Sequence[JsonValue] | None:
        """The values to sweep in this case, for an option that was given as `all`. With None, `all` is just a value."""
        return None
