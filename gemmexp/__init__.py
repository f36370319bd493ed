"""Checked, repeatable benchmarks of low-precision matrix multiplication."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmexp.cli.run import run
    from gemmexp.providers.base import Prepared, Provider
    from gemmexp.results.ranking import best
    from gemmexp.results.store import load

__all__ = ["Prepared", "Provider", "best", "load", "run"]
__version__ = "0.2.0"

# Imported on first use: the supervisor must not load torch, and a worker has no use for Arrow.
_HOMES = {
    "Prepared": "providers.base",
    "Provider": "providers.base",
    "best": "results.ranking",
    "load": "results.store",
    "run": "cli.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
