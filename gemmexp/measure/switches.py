"""PyTorch's global switches, kept for each provider, so that what one sets reaches no rival and no reference."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

_MATMUL = torch.backends.cuda.matmul
_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], object]], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *((partial(torch.is_autocast_enabled, on), partial(torch.set_autocast_enabled, on)) for on in ("cpu", "cuda")),
    *(
        (partial(getattr, _MATMUL, name), partial(setattr, _MATMUL, name))
        for name in (
            "allow_bf16_reduced_precision_reduction",
            "allow_fp16_reduced_precision_reduction",
            "allow_fp16_accumulation",
        )
    ),
)
_SET_ON_IMPORT: dict[str, dict[int, Any]] = {}


class Switches:
    """Those that a provider has set, beginning with those that importing its module set."""

    def __init__(self, module: str) -> None:
        self._own = dict(_SET_ON_IMPORT.get(module, {}))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        usual = [read() for read, _ in _SWITCHES]
        for index, value in self._own.items():
            _SWITCHES[index][1](value)
        try:
            yield
        finally:
            self._own = {index: now for index, (read, _) in enumerate(_SWITCHES) if (now := read()) != usual[index]}
            for index in self._own:
                _SWITCHES[index][1](usual[index])

    @classmethod
    def import_module(cls, module: str) -> None:
        switches = cls(module)
        with switches.applied():
            importlib.import_module(module)
        _SET_ON_IMPORT[module] = switches._own
