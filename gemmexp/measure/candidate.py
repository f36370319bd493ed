"""One provider on its way through one case, and the one place where its failures become outcomes."""

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from gemmexp.measure.switches import Switches
from gemmexp.measure.timers import synchronize
from gemmexp.measure.untimed import with_timed_hooks
from gemmexp.ops.registry import workload_for
from gemmexp.ops.workload import Wrong
from gemmexp.planning.ops import baseline_of
from gemmexp.providers.base import Prepared, Provider
from gemmexp.providers.versions import source_version
from gemmexp.spec.case import Case
from gemmexp.spec.messages import BASELINE, DeviceLost, Outcome, ProviderSpec, Status

Watch = Callable[[str | None], None]

_LONGEST_REASON = 500


class Dropped(Exception):
    """A candidate has failed, and its outcome says how."""


class _Declined(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Candidate:
    def __init__(self, spec: ProviderSpec, case: Case, device: torch.device, watch: Watch) -> None:
        self.spec, self._device, self._watch = spec, device, watch
        self.case = baseline_of(case) if spec.name == BASELINE else case
        self.workload = workload_for(case, baseline=spec.name == BASELINE)
        self.outcome = spec.owning(Outcome(provider=spec.name, status="ok"))
        self._switches = Switches(spec.module)
        self.stage = ""
        """Begins the reason of a failure."""
        self.timed_hooks: dict[str, Mapping[str, str]] = {}
        """For each way, what the probe has found."""

    @property
    def alive(self) -> bool:
        return self.outcome.status == "ok"

    def note(self, **fields: Any) -> None:
        self.outcome = replace(self.outcome, **fields)

    def warn(self, warning: str) -> None:
        if warning not in self.outcome.warnings:
            self.note(warnings=(*self.outcome.warnings, warning))

    def fail(self, status: Status, reason: str) -> None:
        reason = " ".join(reason.split())
        short = reason if len(reason) <= _LONGEST_REASON else reason[: _LONGEST_REASON - 3] + "..."
        self.note(status=status, reason=short, samples_us=(), timer=None, host_us=None, joules=None)

    @contextlib.contextmanager
    def turn(self, hand_over: bool = False) -> Iterator[None]:
        """Runs the provider's code. Whatever goes wrong in it, on the host or on the device, is the provider's.

        With `hand_over` another turn follows at once, which saves telling the supervisor that this one has ended.
        """
        self._watch(self.spec.label)
        try:
            with self._switches.applied():
                yield
            synchronize(self._device)
        except _Declined as declined:
            self.fail(declined.status, str(declined))
        except Wrong as wrong:
            self.fail("wrong", f"{self.stage}{wrong}")
            self.note(accuracy=wrong.accuracy)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            with contextlib.suppress(Exception):  # The provider may have closed stderr.
                traceback.print_exc()
            self.fail(status_of(error), f"{self.stage}{type(error).__name__}: {error}")
            self._check_device()
        if not (hand_over and self.alive):
            self._watch(None)
        if not self.alive:
            raise Dropped

    def load(self, listing: bool = False) -> None:
        """Constructs the provider, and asks whether it will run. With `listing`, first what `all` stands for."""
        if reason := self.workload.why_not(self.case):
            raise _Declined("unsupported", reason)
        provider = self._construct()
        name = f"{self.case.op}_{self.case.variant}"
        if not hasattr(provider, name):
            raise _Declined("unsupported", f"it has no {name}")
        if reason := provider.why_unavailable(self.case, self._device):
            raise _Declined("unavailable", str(reason))
        version = provider.version()
        if type(provider).version is Provider.version:
            version = source_version(type(provider).__module__, self.spec.module, *_texts(self.spec.options))
        self.note(provider_version=None if version is None else str(version))
        if listing and self._list_options(provider):
            return
        if reason := provider.why_not(self.case):
            raise _Declined("unsupported", str(reason))
        self._method = getattr(provider, name)
        self.tunes_by_timing = provider.tunes_by_timing

    def prepare(self, inputs: Any) -> Mapping[str, Prepared]:
        returned = self._method(self.case, inputs)
        ways = returned if isinstance(returned, Mapping) and returned else {"": returned}
        for way in ways.values():
            if not (callable(way) or isinstance(way, Prepared)):
                raise TypeError(f"{self._method.__name__} must return the call to time, not a {type(way).__name__}")
        prepared = {str(name): way if isinstance(way, Prepared) else Prepared(way) for name, way in ways.items()}
        return {
            name: with_timed_hooks(way, self.case, self.timed_hooks.get(name, ())) for name, way in prepared.items()
        }

    def _list_options(self, provider: Provider) -> bool:
        for option in self.spec.open_options:
            if (values := provider.option_values(option, self.case, self._device)) is not None:
                if not (values := json.loads(json.dumps(list(values), allow_nan=False))):
                    raise _Declined("unsupported", provider.why_not(self.case) or f"it has no {option} for this case")
                self.note(listed={**self.outcome.listed, option: values})
        return bool(self.outcome.listed)

    def _construct(self) -> Provider:
        # The options are resolved already, so Hydra sees only its own keys and what it has to build.
        options = dict(self.spec.options)
        built = {key: options.pop(key) for key in self.spec.options if _is_for_hydra(key, options[key])}
        try:
            config = {"_target_": self.spec.target, "_convert_": "all", **built}
            # Hydra takes a millisecond to find a class, which every case would spend on every provider.
            imported = getattr(sys.modules.get(self.spec.module), self.spec.target.rpartition(".")[2], None)
            factory = imported if callable(imported) and not built else instantiate(config, _partial_=True)
            provider = factory(**options)
        except (InstantiationException, ModuleNotFoundError) as wrapped:
            error: BaseException = wrapped
            while error.__cause__ and not isinstance(error, ModuleNotFoundError):
                error = error.__cause__
            if not isinstance(error, ModuleNotFoundError) or not error.name:
                raise error from None
            if not f"{self.spec.target}.".startswith(f"{error.name}."):
                raise _Declined("unavailable", f"needs the module {error.name}, which is not installed") from error
            if (top := error.name.partition(".")[0]) in sys.stdlib_module_names:
                raise ImportError(f"{top} is also the name of one of Python's own modules; rename yours") from None
            raise wrapped.__cause__ or wrapped from None
        if not isinstance(provider, Provider):
            raise TypeError(f"{self.spec.target} must be a subclass of gemmexp.Provider")
        return provider

    def _check_device(self) -> None:
        try:
            synchronize(self._device)
        except RuntimeError as error:
            self.fail("crashed", f"{self.stage}{str(error).splitlines()[0]}")
            raise DeviceLost(self.outcome) from error


def _is_for_hydra(option: str, value: Any) -> bool:
    return option in ("_args_", "_convert_", "_recursive_") or '"_target_":' in json.dumps(value)


def _texts(value: Any) -> list[str]:
    """The strings within an option, such as a nested `_target_`."""
    if isinstance(value, Mapping | list):
        return [text for item in (value.values() if isinstance(value, Mapping) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def status_of(error: BaseException) -> Status:
    # PyTorch's CPU allocator raises a plain RuntimeError, as does CUDA when it has no room to load a kernel.
    said = any(words in str(error) for words in ("can't allocate memory", "CUDA error: out of memory"))
    return "oom" if said or isinstance(error, MemoryError | torch.OutOfMemoryError) else "error"
