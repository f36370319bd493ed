"""Against a stand-in for NVML, which has one GPU with one MIG instance."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from gemmexp.measure.telemetry import Telemetry


def found_in(table):
    def call(key, *_):
        if key not in table:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return table[key]

    return call


@pytest.mark.parametrize(
    ("uuid", "expected"), [("whole", ("GPU-whole", 3, 2.0)), ("slice", ("MIG-slice", 1, None))], ids=["GPU", "MIG"]
)
def test_an_instance_has_its_own_processes_and_its_parents_clocks(monkeypatch, uuid, expected):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByUUID": found_in({"GPU-whole": "gpu", "MIG-slice": "instance"}),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": found_in({"instance": "gpu"}),
        "nvmlDeviceGetComputeRunningProcesses": found_in({"gpu": [1, 2, 3], "instance": [1]}),
        "nvmlDeviceGetTotalEnergyConsumption": found_in({"gpu": 2000}),
        "nvmlDeviceGetClockInfo": found_in({"gpu": 1980}),
        "nvmlDeviceGetCurrentClocksEventReasons": found_in({"gpu": 0x5}),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuid))
    telemetry = Telemetry(torch.device("cuda", 0))
    assert (telemetry.uuid, telemetry.processes(), telemetry.energy_j()) == expected
    assert (telemetry.sm_mhz(), telemetry.throttles()) == (1980, {"power_cap"})
