import contextlib
import itertools
import statistics
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from gemmexp import Provider
from gemmexp.measure.launcher import Launcher
from gemmexp.measure.sampling import Sampler, Timed
from gemmexp.measure.telemetry import Telemetry
from gemmexp.measure.timers import Cupti, Reading, TimerFailed, WallClock, spans
from gemmexp.spec.timing import TimingPolicy
from gemmexp_kernels import gemm

CPU = torch.device("cpu")


class Scripted(WallClock):
    def __init__(self, durations):
        self.durations = iter(durations)

    def time(self, work):
        work()
        self._readings.append(Reading(next(self.durations)))


def sample(durations, names="a", steps=1, **policy):
    order = []
    launchers = [Launcher([lambda name=name: order.append(name)], steps) for name in names]
    candidates = [Timed(launcher, contextlib.nullcontext) for launcher in launchers]
    policy = TimingPolicy(name="test", warmup_calls=0, max_time_s=1e6, **policy)
    return Sampler(CPU, Telemetry(CPU)).sample(candidates, policy, Scripted(durations)), "".join(order)


def test_rounds_go_there_and_back_and_samples_keep_their_round():
    results, order = sample(itertools.count(1), "abc", min_samples=4, max_samples=4)
    assert order == "abccbaabccba"
    assert [each.times_us for each in results] == [[1, 6, 7, 12], [2, 5, 8, 11], [3, 4, 9, 10]]


def test_a_turn_takes_its_samples_without_waiting_for_the_device(monkeypatch):
    results, order = sample(itertools.count(1), "ab", min_samples=5, max_samples=5, samples_per_turn=3)
    assert order == "aaabbbbbaa"
    assert [each.times_us for each in results] == [[1, 2, 3, 9, 10], [4, 5, 6, 7, 8]]
    waits = []
    monkeypatch.setattr("gemmexp.measure.sampling.synchronize", waits.append)
    sample(itertools.count(1), min_samples=8, max_samples=8, samples_per_turn=8)
    assert len(waits) == 2  # after the warm-up, and after the turn


def test_sampling_stops_on_precision_or_at_the_limit():
    def count(durations):
        return len(sample(itertools.cycle(durations), min_samples=4, max_samples=20, precision=0.005)[0][0].times_us)

    assert (count([100]), count([99, 101]), count([50, 150])) == (4, 8, 20)


def test_a_sample_is_the_time_of_one_call_of_one_microbatch():
    (samples,), order = sample([2000], steps=4, cache="warm", calls_per_sample=5, min_samples=1, max_samples=1)
    assert samples.times_us == [100] and len(order) == 5


def test_a_span_runs_from_the_first_start_to_the_last_end_between_marks():
    records = [(0, 900, "scrub"), (1000, 1100, "mark"), (2000, 9000, "void a"), (3000, 4000, "b"), (9500, 9600, "mark")]
    assert spans(records[::-1], "mark", 1) == [Reading(7.0, ("a", "b"), 8.0)]
    marks = [(start, start + 1, "mark") for start in (10_000, 11_000, 12_000, 20_000)]
    copies = [(13_000, 14_000, "void at::native::elementwise_kernel<128>"), (15_000, 16_000, "Memcpy DtoD")]
    _, nothing, copying = spans(records + marks + copies, "mark", 3)
    assert (nothing, copying.duration_us, copying.custom_us) == (Reading(0), 3.0, 0)
    with pytest.raises(TimerFailed):
        spans(records[:-1], "mark", 1)


@pytest.mark.parametrize(
    ("timing", "timer"),
    {
        "cold": "cupti",
        "warm": "cupti",
        "sustained": "events",
        "eager": "wall_clock",
        "do_bench": "events",
        "autorange": "wall_clock",
        "per_call_events": "events",
        "event_loop": "events",
    }.items(),
)
def test_every_policy_gives_paired_samples_from_its_timer(measure, device, timing, timer):
    brief = {"min_samples": 3, "max_samples": 3, "warmup_s": 0.01}
    brief |= {"min_sample_s": 0.01} if timing in ("sustained", "autorange") else {}
    sizes = {"n": 2048, "k": 2048} if timing == "sustained" else {}
    for outcome in measure("gemmexp", timing=timing, policy=brief, baseline=True, **sizes).values():
        assert (outcome.status, outcome.timer) == ("ok", timer if device.type == "cuda" else "wall_clock")
        assert len(outcome.samples_us) == 3 and statistics.median(outcome.samples_us) > 0
        assert bool(outcome.kernels) == (outcome.timer == "cupti")


@pytest.mark.parametrize("wait", [lambda y: y[0, 0].item(), lambda y: y.is_cuda and torch.cuda.synchronize()])
def test_a_call_that_cannot_be_captured_makes_only_its_own_row_eager(measure, device, wait):
    class Waits(Provider):
        def gemm_matmul(self, case, inputs):
            return lambda: (wait(y := gemm(inputs.x, inputs.w)), y)[1]

    on_gpu = device.type == "cuda"
    for name, outcome in measure("gemmexp", Waits, baseline=True).items():
        eager = on_gpu and name == "Waits"
        assert outcome.timer == ("cupti" + "_eager" * eager if on_gpu else "wall_clock")
        assert any("Waits cannot be captured" in warning for warning in outcome.warnings) == eager
    assert measure("gemmexp")["gemmexp"].timer == ("cupti" if on_gpu else "wall_clock")


def test_work_that_is_timed_aside_is_no_sample(monkeypatch):
    marks = [(0, 1, "heaviside"), (10, 11, "heaviside"), (20, 21, "heaviside"), (40, 41, "heaviside")]
    records = [*marks, (2, 5, "hook"), (22, 29, "gemm")]
    gpu = {"device_type": lambda: torch.autograd.DeviceType.CUDA, "is_user_annotation": lambda: False}
    events = [
        SimpleNamespace(start_ns=start.__int__, end_ns=end.__int__, name=name.__str__, **gpu)
        for start, end, name in records
    ]
    profile = MagicMock(**{"kineto_results.events.return_value": events, "__exit__.return_value": False})
    monkeypatch.setattr(torch.autograd.profiler, "profile", lambda **_: profile)
    timer, aside = Cupti(torch.device("cpu")), []
    with timer.window() as readings:
        assert timer.aside(lambda: "unpacked", aside) == "unpacked"
        timer.time(lambda: None)
    assert [each.kernels for each in (*aside, *readings)] == [("hook",), ("gemm",)] and len(readings) == 1
