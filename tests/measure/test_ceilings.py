import torch

from gemmexp.measure import ceilings
from gemmexp.measure.launcher import Launcher, NotCapturable
from gemmexp.measure.sampling import Sampler
from gemmexp.measure.telemetry import Telemetry
from gemmexp.measure.timers import WallClock


def test_calls_that_no_graph_can_hold_still_give_ceilings(monkeypatch):
    refused = []

    def refuse(launcher, rehearsal):
        refused.append(launcher)
        raise NotCapturable("it waits for the GPU")

    monkeypatch.setattr(Launcher, "capture", refuse)
    for name, value in {"_SIDE": 32, "_READ_BYTES": 1024, "Events": WallClock}.items():
        monkeypatch.setattr(ceilings, name, value)
    cpu = torch.device("cpu")
    _, alone = ceilings._measure(Sampler(cpu, Telemetry(cpu)))
    assert alone and [launcher.launches > 0 for launcher in refused] == [True] * 3
