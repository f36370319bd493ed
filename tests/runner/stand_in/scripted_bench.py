"""A bench that keeps the real one's contract with the supervisor, and asks each provider what its time is."""

import json
import pkgutil
from pathlib import Path

from gemmexp.measure.messages import BASELINE, Accuracy, DeviceError, DeviceLost, Machine, Outcome

ROUNDS = 10
BASELINE_US = 3000.0
AFTERWARDS = []
"""Calls that providers leave behind, to be run during the bench's own work."""


class Bench:
    def __init__(self, device):
        file = Path("machine.json")
        machine = json.loads(file.read_text()) if file.exists() else {}
        if device in machine.get("absent", ()):
            raise DeviceError("there is no such card")
        on_gpu = device != "cpu"
        self.machine = Machine(
            host="test",
            device=machine.get("device", "Test GPU") if on_gpu else "Test CPU",
            device_uuid=device,
            compute_capability="9.0" if on_gpu else None,
            torch_version="0",
        )

    def measure(self, request, watch):
        samples = {spec.name: [] for spec in request.providers}
        outcomes = {}
        for _ in range(ROUNDS):
            for spec in request.providers:
                if spec.name not in outcomes:
                    watch(spec.name)
                    try:
                        samples[spec.name].append(pkgutil.resolve_name(spec.target)(**spec.options).run(request.case))
                    except DeviceLost:
                        raise
                    except Exception as error:  # noqa: BLE001
                        status = "unsupported" if isinstance(error, NotImplementedError) else "error"
                        outcomes[spec.name] = Outcome(provider=spec.name, status=status, reason=str(error))
            watch(None)
            while AFTERWARDS:
                AFTERWARDS.pop()()
        if request.baseline:
            samples[BASELINE] = [BASELINE_US] * ROUNDS
        accuracy = Accuracy(0.1, 0.002, 0.003, 1.0, 0.037)
        extra = {"nvtx": True} if request.profile else {}
        return [
            outcomes.get(name)
            or Outcome(provider=name, status="ok", samples_us=tuple(times), accuracy=accuracy, extra=extra)
            for name, times in samples.items()
        ]
