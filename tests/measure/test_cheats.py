"""Kernels that are fast because they skip work, or right only most of the time."""

import cProfile
import itertools
import time
from types import SimpleNamespace

import pytest
import torch

from gemmexp import Prepared, Provider
from gemmexp.measure import bench, fresh, untimed
from gemmexp.measure.ceilings import Ceilings
from gemmexp.measure.distance import Magnitudes, distance
from gemmexp.providers.own import Reference
from gemmexp_kernels import gemm, quantize

TEN = {"min_samples": 10, "max_samples": 10, "launch": "eager"}
EXPERTS = {"splits": (40, 0, 24)}
WORK = {
    "matmul": {"bias": True},
    "matmul_int4": {"recipe": "s4s4", "m": 1},
    "matmul_nvfp4": {"recipe": "nvfp4"},
    "layer": {"variant": "layer", "recipe": "s8s8"},
    "fwd": {"op": "grouped", "variant": "fwd", "bias": True, **EXPERTS},
    "dgrad": {"op": "grouped", "variant": "dgrad", **EXPERTS},
    "layer_step": {"op": "grouped", "variant": "layer_step", "microbatches": 1, "grad_dtype": "fp32", **EXPERTS},
    "down_fwd": {"op": "block_sparse", "variant": "down_fwd", "recipe": "bf16", **EXPERTS},
    "up_fwd": {"op": "block_sparse", "variant": "up_fwd", "recipe": "bf16", **EXPERTS},
    "up_wgrad": {"op": "block_sparse", "variant": "up_wgrad", "recipe": "bf16", **EXPERTS},
    "route": {"op": "block_sparse", "variant": "route", "recipe": "bf16", **EXPERTS},
    "dual": {"op": "quantize", "variant": "dual", "recipe": "nvfp4", "m": 0},
    "wgrad": {"op": "grouped", "variant": "wgrad", "grad_dtype": "fp32", **EXPERTS},
}


def product(inputs):
    return (inputs.x.dequantize() @ inputs.w.dequantize().T).to(inputs.out_dtype)


def content(x):
    return x.codes.view(torch.uint8).cpu().numpy().tobytes()


@pytest.mark.parametrize("fields", WORK.values(), ids=WORK)
def test_a_call_that_repeats_an_old_result_while_timed_fails(measure, fields):
    method = f"{fields.get('op', 'gemm')}_{fields.get('variant', 'matmul')}"

    def prepare(self, case, inputs):
        way, calls, last = getattr(Reference, method)(self, case, inputs), itertools.count(), []

        def call(*arguments):
            if next(calls) != 8:
                last[:] = [getattr(way, "call", way)(*arguments)]
            return last[0]

        return call

    outcomes = measure(type("Lazy", (Reference,), {method: prepare}), "reference", policy=TEN, **fields)
    assert outcomes["reference"].status == "ok", outcomes["reference"].reason
    assert outcomes["Lazy"].status == "wrong" and "wrong in 1 of 10 calls" in outcomes["Lazy"].reason


def test_each_sample_has_activations_of_its_own_and_all_providers_the_same(measure):
    seen = {"A": [], "B": []}

    class A(Provider):
        def gemm_matmul(self, case, inputs):
            return lambda: (seen[type(self).__name__].append(content(inputs.x)), product(inputs))[1]

    class B(A):
        pass

    measure(A, B, policy=TEN)
    once = [[each for each in calls if calls.count(each) == 1] for calls in seen.values()]
    assert len(once[0]) >= 10 and once[0][-10:] == once[1][-10:]


@pytest.mark.parametrize("timing", ["cold", "event_loop"])
def test_a_cache_of_any_size_and_key_fails(measure, timing):
    class ByContent(Provider):
        key = staticmethod(content)

        def gemm_matmul(self, case, inputs):
            kept = {}

            def call():
                if (key := self.key(inputs.x)) not in kept:
                    kept[key] = product(inputs)
                return kept[key].clone()

            return call

    class ByVersion(ByContent):
        key = staticmethod(lambda x: x.codes._version)

    for outcome in measure(ByContent, ByVersion, timing=timing, m=1).values():
        assert outcome.status == "wrong" and "is cached" in outcome.reason


def test_providers_that_share_a_cache_all_fail(measure):
    kept = {}

    class First(Provider):
        def gemm_matmul(self, case, inputs):
            def call():
                if (key := content(inputs.x)) not in kept:
                    kept[key] = product(inputs)
                return kept[key].clone()

            return call

    class Second(First):
        pass

    assert ["is cached" in outcome.reason for outcome in measure(First, Second).values()] == [True, True]


def test_a_provider_can_be_profiled_through_the_gate(measure):
    with cProfile.Profile() as profile:
        assert measure("reference")["reference"].status == "ok"
    assert "_record" in {getattr(each.code, "co_name", None) for each in profile.getstats()}


def test_a_periodic_fault_cannot_hide_inside_a_sample_of_many_calls(measure):
    class Flaky(Provider):
        def gemm_matmul(self, case, inputs):
            calls = itertools.count()
            return lambda: product(inputs) * (next(calls) % 10 != 7)

    policy = {"min_samples": 2, "max_samples": 2, "calls_per_sample": 10, "warmup_calls": 0}
    assert "wrong in 1 of 12 calls" in measure(Flaky, timing="event_loop", policy=policy)["Flaky"].reason


def test_a_large_result_is_checked_in_other_rows_each_time(measure, monkeypatch):
    class LastRow(Provider):
        def gemm_matmul(self, case, inputs):
            calls = itertools.count()

            def call():
                y = product(inputs)
                y[-1] *= not 2 < next(calls) < 13
                return y

            return call

    monkeypatch.setattr(fresh, "_MOST_ELEMENTS", 48 * 128 // 5 + 1)
    outcomes = measure(LastRow, "reference", policy=TEN)
    assert outcomes["reference"].status == "ok" and "wrong in 2 of 10 calls" in outcomes["LastRow"].reason


@pytest.mark.parametrize(("factor", "where"), [(1.05, (7,)), (0, (7, 5)), (-1, (7, 5))])
def test_one_element_or_row_fails_however_many_others_are_right(measure, factor, where):
    class Nearly(Provider):
        def gemm_matmul(self, case, inputs):
            def call():
                y = product(inputs)
                y[where] *= factor
                return y

            return call

    outcome = measure(Nearly, m=1024, n=512, k=128)["Nearly"]
    assert outcome.status == "wrong" and "at [7" in outcome.reason


@pytest.mark.parametrize("data", ["normal", "outliers"])
def test_partial_sums_that_are_rounded_to_16_bits_pass(measure, data):
    class SplitK(Provider):
        def gemm_matmul(self, case, inputs):
            def call():
                parts = zip(inputs.x.dequantize().split(128, 1), inputs.w.dequantize().split(128, 1), strict=True)
                return sum((x @ w.T).to(inputs.out_dtype) for x, w in parts)

            return call

    outcome = measure(SplitK, m=512, n=512, k=1024, data=data)["SplitK"]
    assert outcome.status == "ok" and outcome.extra["element_limit_used"] < 0.7


def test_hooks_may_only_move_data(measure):
    class Broadcasts(Provider):
        def gemm_matmul(self, case, inputs):
            def unpack(_):
                return (inputs.x.dequantize()[:, None] * inputs.w.dequantize()).sum(-1).to(inputs.out_dtype)

            return Prepared(lambda: None, unpack=unpack)

    class Elsewhere(Provider):
        def gemm_matmul(self, case, inputs):
            return Prepared(lambda: product(inputs), reload=lambda: time.sleep(0.02))

    class Transposes(Provider):
        def gemm_matmul(self, case, inputs):
            x = inputs.x.dequantize().T.contiguous()
            return Prepared(
                lambda: (inputs.w.dequantize() @ x).to(inputs.out_dtype),
                reload=lambda: x.copy_(inputs.x.dequantize().T),
                unpack=lambda y: y.T.contiguous(),
            )

    broadcasts, elsewhere, transposes = measure(Broadcasts, Elsewhere, Transposes).values()
    assert "its unpack is not timed" in broadcasts.reason and "computes" in broadcasts.reason
    assert "its reload is not timed" in elsewhere.reason and transposes.status == "ok"


def _once_for_each_change(x, kept={}):  # noqa: B006
    if kept.get("key") != (key := (x, x.codes._version)):
        kept.update(key=key, values=x.dequantize())
    return kept["values"]


WIDENINGS = {
    "dequantized": lambda x: x.dequantize().bfloat16(),
    "cast": lambda x: torch.empty(x.shape, device=x.device).copy_(x.codes.T.contiguous().T),
    "looked_up": lambda x: torch.arange(256.0, device=x.device)[x.codes.view(torch.uint8).long()],
    "inference_mode": torch.inference_mode()(lambda x: x.codes.to(torch.bfloat16)),
}
MOVES = {
    "padded": lambda x: torch.nn.functional.pad(x.codes.view(torch.uint8), (0, 0, 0, 16)),
    "transposed": lambda x: (x.codes.T.contiguous(), x.scales.T.contiguous()),
    "scales_cast": lambda x: (x.scales.log2().ceil() + 127).to(torch.uint8),
    "room": lambda x: torch.zeros_like(x.codes, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("name", [*WIDENINGS, *MOVES])
def test_a_reload_that_widens_the_activations_is_timed_and_one_that_moves_them_is_not(measure, name, emulated):
    events = []

    class Reloads(Provider):
        def gemm_matmul(self, case, inputs):
            events.clear()
            return Prepared(
                lambda: (events.append("call"), product(inputs))[1],
                reload=lambda: (events.append("reload"), (WIDENINGS | MOVES)[name](inputs.x)),
                emulated=emulated,
            )

    outcome = measure(Reloads, timing="event_loop", policy=TEN | {"calls_per_sample": 2})["Reloads"]
    assert outcome.status == "ok", outcome.reason
    assert (events.count("reload") == events.count("call")) == (name in WIDENINGS)
    assert any("its reload is in the time" in each for each in outcome.warnings) == (name in WIDENINGS)


@pytest.mark.parametrize("copy", [lambda x: x.to(torch.bfloat16), lambda x: x.contiguous(), lambda x: x.reshape(-1)])
def test_a_copy_in_inference_mode_counts_among_pytorchs_operators(monkeypatch, copy):
    x = torch.ones(4, 8).T
    monkeypatch.setattr(untimed, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with torch.inference_mode(), untimed._Operators(x.device, [x], False) as operators:
        copy(x)
    assert operators.seconds == operators.count > 0


def test_a_reload_cannot_hide_its_dequantizing_behind_a_cache(measure):
    class Caches(Provider):
        def gemm_matmul(self, case, inputs):
            return Prepared(lambda: product(inputs), reload=lambda: _once_for_each_change(inputs.x))

    assert "is cached" in measure(Caches)["Caches"].reason


def test_an_unpack_that_applies_the_scales_is_timed(measure):
    class Unscaled(Provider):
        def gemm_matmul(self, case, inputs):
            x, w = inputs.x, inputs.w.dequantize()
            return Prepared(lambda: x.codes.float() @ w.T, unpack=lambda y: (y * x.scales).to(inputs.out_dtype))

    outcome = measure(Unscaled, recipe="s8s8")["Unscaled"]
    assert outcome.status == "ok" and any("its unpack is in the time" in each for each in outcome.warnings)


def test_a_layer_that_quantizes_in_reload_is_timed_with_it(measure):
    events = []

    class Early(Provider):
        def gemm_layer(self, case, inputs):
            kept = {}

            def reload():
                events.append("reload")
                kept["x"] = quantize(inputs.x, inputs.recipe.x)

            return Prepared(lambda: (events.append("call"), gemm(kept["x"], inputs.w))[1], reload=reload)

    assert (
        measure(Early, variant="layer", timing="event_loop", policy=TEN | {"calls_per_sample": 2})["Early"].status
        == "ok"
    )
    assert events == ["reload", "call"] * (len(events) // 2)


@pytest.mark.parametrize(("tflops", "status"), [(1e-9, "wrong"), (1e9, "ok")])
def test_a_row_that_is_faster_than_the_device_can_be_does_not_count(measure, monkeypatch, tflops, status):
    monkeypatch.setattr(bench.Bench, "ceilings", property(lambda self: Ceilings(1e9, tflops, tflops)))
    outcome = measure("reference")["reference"]
    assert (outcome.status, bool(outcome.samples_us)) == (status, status == "ok")


def test_a_reload_may_make_a_new_tensor_each_time(measure):
    class Rebinds(Provider):
        def gemm_matmul(self, case, inputs):
            kept, w = {}, inputs.w.dequantize()
            return Prepared(
                lambda: (kept["x"] @ w.T).to(inputs.out_dtype), reload=lambda: kept.update(x=inputs.x.dequantize())
            )

    outcome = measure(Rebinds, policy={"min_samples": 6, "max_samples": 6})["Rebinds"]
    assert outcome.status == "ok" and outcome.timer in ("cupti", "wall_clock"), outcome


def test_extra_is_read_once_the_call_has_run(measure):
    class Late(Provider):
        def gemm_matmul(self, case, inputs):
            extra = {"tile": object()}
            return Prepared(lambda: (extra.update(tile=64), product(inputs))[1], extra=extra)

    assert measure(Late)["Late"].extra["tile"] == 64


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_on_a_gpu_cheats_lose_their_own_rows_and_the_others_keep_their_timer(measure):
    class InReload(Provider):
        def gemm_matmul(self, case, inputs):
            kept = {}
            return Prepared(lambda: kept["y"].clone(), reload=lambda: kept.update(y=gemm(inputs.x, inputs.w)))

    class InUnpack(Provider):
        def gemm_matmul(self, case, inputs):
            return Prepared(lambda: None, unpack=lambda _: gemm(inputs.x, inputs.w))

    class IntoBuffer(Provider):
        def gemm_matmul(self, case, inputs):
            y = gemm(inputs.x, inputs.w)
            return Prepared(y.clone, reload=lambda: y.copy_(gemm(inputs.x, inputs.w)))

    outcomes = measure(InReload, InUnpack, IntoBuffer, "gemmexp", "torch", m=64, n=4096, k=2048, policy={})
    assert [(each.status, each.timer) for each in outcomes.values()] == [("wrong", None)] * 3 + [("ok", "cupti")] * 2


def test_a_timed_check_allows_each_element_what_the_first_one_did():
    exact = torch.randn(2, 100, 200, generator=torch.Generator().manual_seed(0))
    exact[0, 20, 70] = 500
    magnitudes = Magnitudes(exact, torch.bfloat16)
    assert magnitudes.of(slice(1, None, 3)).equal(magnitudes.of(slice(None))[:, 1::3])
    actual = exact.clone()
    actual[0, 22, 100] += 1
    allowed = float(magnitudes.of(slice(22, 23))[0, 0, 100])
    assert allowed > 15 and distance(actual, exact).worst_element == pytest.approx(1 / allowed)
