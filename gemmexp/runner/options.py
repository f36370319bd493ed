"""Refuses an option that a provider's constructor does not take, before anything is measured."""

import contextlib
import inspect
import pkgutil

from gemmexp.spec.errors import InputError, unknown
from gemmexp.spec.messages import ProviderSpec

_HYDRAS = ("_args_", "_convert_", "_recursive_", "_partial_")


class ProviderRefused(InputError):
    """A provider's entry is at fault, on any machine."""


def why_not_taken(spec: ProviderSpec) -> str | None:
    """In a worker, since it imports the provider. A class that cannot be imported gets a row that says why."""
    with contextlib.suppress(Exception):
        parameters = inspect.signature(pkgutil.resolve_name(spec.target)).parameters.values()
        if all(each.kind != each.VAR_KEYWORD for each in parameters):
            names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
            for option in spec.options:
                if option not in (*names, *_HYDRAS):
                    return f"provider.{spec.name}: {unknown('option', option, names)}"
    return None
