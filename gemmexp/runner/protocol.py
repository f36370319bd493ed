"""The messages between the supervisor and a worker.

Requests go down as pickles. Replies come up as JSON, so that nothing a worker sends (not even `torch.__version__`,
which is a class of torch's) can make the supervisor import a module.
"""

import json
from dataclasses import dataclass, is_dataclass
from typing import Any, get_args

from pydantic import TypeAdapter

from gemmexp.spec.messages import Machine, Occupancy, Outcome, ProviderSpec, Request, Status


class Screening(Request):
    """A request that ends once each provider has said whether it would run."""


class Compiling(Request):
    """A request that ends once each provider has been called, unchecked and untimed."""


@dataclass(frozen=True)
class OptionsQuery:
    """Asks whether the provider takes its options. The one outcome has a reason if it does not."""

    provider: ProviderSpec


class OccupancyQuery:
    """Asks for the device's `Occupancy`."""


Query = Request | OptionsQuery | OccupancyQuery


@dataclass(frozen=True)
class Running:
    """From `since_s` on the monotonic clock, the worker runs the code of the candidate with this label, or its own."""

    provider: str | None
    since_s: float
    importing: bool = False


@dataclass(frozen=True)
class Measured:
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Lost:
    """The worker cannot go on: it has no device, a provider made that unusable, it raised, or it has died."""

    outcome: Outcome


def lost(status: Status, reason: str) -> Lost:
    return Lost(Outcome(provider="", status=status, reason=reason))


Reply = Machine | Running | Measured | Lost | Occupancy
"""A worker that is ready sends its machine."""

_READERS: dict[str, TypeAdapter[Any]] = {kind.__name__: TypeAdapter(kind) for kind in get_args(Reply)}
_ENCODER = json.JSONEncoder(
    default=lambda value: vars(value) if is_dataclass(value) else str(value), ensure_ascii=False
)


def encode(reply: Reply) -> bytes:
    return _ENCODER.encode([type(reply).__name__, reply]).encode(errors="replace")


def decode(data: bytes) -> Reply:
    """Raises ValueError if `data` is not a reply."""
    match json.loads(data):
        case [str(name), dict(fields)] if name in _READERS:
            return _READERS[name].validate_python(fields)
    raise ValueError("not a reply")
