"""A bench that keeps the real one's contract with the supervisor, and asks each provider what its time is."""

import importlib
import json
import os
import pkgutil
from pathlib import Path

from gemmexp.spec.messages import BASELINE, Accuracy, DeviceError, DeviceLost, Machine, Occupancy, Outcome

ROUNDS = 10
BASELINE_US = 3000.0
AFTERWARDS = []
"""Calls that providers leave behind, to be run during the bench's own work."""


def contexts():
    """The device of each worker that is alive, by its process id."""
    started = (line.split() for line in Path("contexts.txt").read_text().splitlines())
    return {pid: device for pid, device in started if Path(f"/proc/{pid}").exists()}


class Bench:
    import_module = staticmethod(importlib.import_module)

    def __init__(self, device):
        file = Path("machine.json")
        machine = json.loads(file.read_text()) if file.exists() else {}
        if device in machine.get("absent", ()):
            raise DeviceError("there is no such GPU")
        self._device, self._free_bytes = device, machine.get("free_bytes", 80 << 30)
        if machine.get("exclusive") and Path("contexts.txt").exists() and device in contexts().values():
            raise DeviceError("the GPU is busy")
        with Path("contexts.txt").open("a") as started:
            started.write(f"{os.getpid()} {device}\n")
        on_gpu = device != "cpu"
        self.machine = Machine(
            host="test",
            device=machine.get("device", "Test GPU") if on_gpu else "Test CPU",
            device_uuid=device,
            compute_capability="9.0" if on_gpu else None,
            torch_version="0",
        )

    def occupancy(self):
        return Occupancy(self._free_bytes, list(contexts().values()).count(self._device))

    def screen(self, spec, case, watch):
        watch(spec.label)
        listed = {option: _construct(spec).values(case) for option in spec.open_options}
        return Outcome(provider=spec.name, status="ok", listed=listed)

    def compile(self, request, watch):
        for spec in request.providers:
            watch(spec.label)
            _construct(spec).compile(request.case)
        return [Outcome(provider=spec.label, status="ok") for spec in request.providers]

    def measure(self, request, watch):
        devices = list(contexts().values())
        warnings = ("there were extra workers",) * (len(devices) > len(set(devices)))
        prepare_s = {}
        samples = {spec.label: [] for spec in request.providers}
        outcomes = {}
        for _ in range(ROUNDS):
            for spec in request.providers:
                if spec.label not in outcomes:
                    watch(spec.label)
                    try:
                        provider = _construct(spec)
                        prepare_s.setdefault(spec.label, provider.prepare(request.case))
                        samples[spec.label].append(provider.run(request.case))
                    except DeviceLost:
                        raise
                    except Exception as error:  # noqa: BLE001
                        status = "unsupported" if isinstance(error, NotImplementedError) else "error"
                        outcomes[spec.label] = Outcome(provider=spec.label, status=status, reason=str(error))
            watch(None)
            while AFTERWARDS:
                AFTERWARDS.pop()()
        if request.baseline:
            samples[BASELINE] = [BASELINE_US] * ROUNDS
        accuracy = Accuracy(0.1, 0.002, 0.003, 1.0, 0.037)
        extra = {"nvtx": True} if request.profile else {}
        return [
            outcomes.get(name)
            or Outcome(
                provider=name,
                status="ok",
                samples_us=tuple(times),
                accuracy=accuracy,
                extra=extra,
                warnings=warnings,
                prepare_s=prepare_s.get(name),
            )
            for name, times in samples.items()
        ]


def _construct(spec):
    return pkgutil.resolve_name(spec.target)(**spec.options)
