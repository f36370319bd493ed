import itertools

import pytest
import torch

from gemmexp import Provider
from gemmexp.measure.candidate import status_of
from gemmexp.measure.distance import distance
from gemmexp.ops.data import Source
from gemmexp.providers.base import Prepared
from gemmexp.providers.own import Reference
from gemmexp.spec.messages import ProviderSpec
from gemmexp_kernels import Quantized, quantize

SPLITS = (162, 0, 77, 0, 83)


def product(inputs):
    return (inputs.x.dequantize() @ inputs.w.dequantize().T).to(inputs.out_dtype)


@pytest.mark.parametrize("data", ["normal", "uniform", "zeros"])
def test_each_planted_fault_is_caught_for_its_own_reason(measure, data):
    reasons = {
        "doubled": "relative error of 1",
        "unwritten_row": "not written in the tile at [32, 0]",
        "one_element": "in the element at [47,",
        "one_row": "error of",
        "flaky": "while timed: y was wrong in 1 of 10 calls",
        "cached": "is cached",
        "in_reload": "its reload is not timed",
        "in_unpack": "its unpack is not timed",
        "no_work": "while timed: y was wrong in 9 of 10 calls",
        "shifted_scales": "relative error",
        "early_work": "while preparing",
        "modified_inputs": "modified its inputs: x.scales",
    }
    if data == "zeros":  # Zeros, or an old result, are then right.
        del reasons["flaky"], reasons["no_work"]
    specs = [
        ProviderSpec(str(fault), "gemmexp.measure.planted.Planted", {"fault": fault}) for fault in (*reasons, None)
    ]
    outcomes = measure(*specs, data=data, policy={"min_samples": 10, "max_samples": 10, "launch": "eager"})
    assert outcomes.pop("None").status == "ok"
    for fault, outcome in outcomes.items():
        assert (outcome.status, outcome.samples_us) == ("wrong", ()) and reasons[fault] in outcome.reason


def test_one_bad_tile_is_found_however_large_the_matrix():
    exact = torch.randn(16384, 256, generator=torch.Generator().manual_seed(0))
    actual = exact.clone()
    actual[-1] = 0
    errors = distance(actual, exact)
    assert errors.rel_l2 < 1e-2 and errors.worst_tile > 0.2 and errors.worst_at[0] == 16368
    assert distance(exact * 0, exact * 0).worst_tile == 0


def test_failures_cost_only_their_own_rows(measure):
    class Shape(Provider):
        def gemm_matmul(self, case, inputs):
            return lambda: product(inputs).T

    class Cached(Provider):
        def gemm_matmul(self, case, inputs):
            kept = []
            return Prepared(lambda: (kept or [kept.append(product(inputs)), kept][1])[0], reload=kept.clear)

    class Raises(Provider):
        def gemm_matmul(self, case, inputs):
            raise KeyError("tile")

    class Hungry(Provider):
        def gemm_matmul(self, case, inputs):
            return lambda: torch.empty(2**50, device=inputs.x.device)

    class NoCall(Provider):
        def gemm_matmul(self, case, inputs):
            return product(inputs)

    class Nothing(Provider):
        pass

    outcomes = measure(Shape, Cached, Raises, Hungry, NoCall, Nothing, "reference", baseline=True)
    assert [outcome.status for outcome in outcomes.values()] == [
        "wrong",
        "wrong",
        "error",
        "oom",
        "error",
        "unsupported",
        "ok",
        "ok",
    ]
    assert "[48, 128]" in outcomes["Shape"].reason and "is cached" in outcomes["Cached"].reason
    assert "KeyError" in outcomes["Raises"].reason and "call to time" in outcomes["NoCall"].reason


def test_a_failure_while_timed_leaves_the_others_paired(measure):
    class Tires(Provider):
        def gemm_matmul(self, case, inputs):
            calls = iter(range(6))
            return lambda: (next(calls), product(inputs))[1]

    outcomes = measure(
        "reference", Tires, baseline=True, policy={"min_samples": 8, "max_samples": 8, "launch": "eager"}
    )
    assert outcomes["Tires"].status == "error" and outcomes["Tires"].reason.startswith("while timed")
    assert len(outcomes["reference"].samples_us) == len(outcomes["baseline"].samples_us) == 8


CLOBBERS = {
    "relayout": lambda w: setattr(w, "data", w.t().contiguous().t()),
    "transpose": torch.Tensor.t_,
    "resize": lambda w: w.resize_(0),
    "zero": torch.Tensor.zero_,
}


@pytest.mark.parametrize("from_call", [0, 7])
@pytest.mark.parametrize("clobber", CLOBBERS.values(), ids=CLOBBERS)
def test_clobbering_the_shared_operands_costs_only_the_clobberers_row(measure, clobber, from_call):
    seen = []

    class Clobberer(Provider):
        def gemm_matmul(self, case, inputs):
            calls = itertools.count()
            return lambda: (product(inputs), next(calls) >= from_call and clobber(inputs.w.codes))[0]

    class Witness(Provider):
        def gemm_matmul(self, case, inputs):
            w = inputs.w.codes
            return lambda: (seen.append(w.is_contiguous() and bool(w.any())), product(inputs))[1]

    policy = {"min_samples": 8, "max_samples": 8, "launch": "eager"}
    witness, clobberer, baseline = measure(Witness, Clobberer, recipe="bf16", baseline=True, policy=policy).values()
    assert (witness.status, baseline.status, len(witness.samples_us)) == ("ok", "ok", 8)
    assert all(seen[-10:]) and "modified" not in str(witness.warnings)
    assert clobberer.status == "wrong" and "it modified its inputs: w.codes" in clobberer.reason


def test_a_providers_global_switches_hold_only_in_its_own_turns(measure):
    seen = {True: set(), False: set()}

    class Plain(Provider):
        sets = False

        def gemm_matmul(self, case, inputs):
            return lambda: (seen[self.sets].add(state()), product(inputs))[1]

    class Sets(Plain):
        sets = True

        def __init__(self):
            torch.set_autocast_enabled("cpu", True)
            torch.set_grad_enabled(False)

    def state():
        return torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()

    outcomes = measure(Sets, Plain)
    assert (seen, state()) == ({True: {(True, False)}, False: {(False, True)}}, (False, True))
    assert outcomes["Plain"].accuracy == measure(Plain)["Plain"].accuracy


def test_wgrad_must_add_and_must_leave_empty_experts_alone(measure):
    class Overwrites(Reference):
        def grouped_wgrad(self, case, inputs):
            add = super().grouped_wgrad(case, inputs).call
            return lambda: (inputs.grad[0].zero_(), add())

    class ClearsEmpty(Reference):
        def grouped_wgrad(self, case, inputs):
            add = super().grouped_wgrad(case, inputs).call
            return lambda: (inputs.grad[3].zero_(), add())

    outcomes = measure(
        Overwrites, ClearsEmpty, "reference", op="grouped", variant="wgrad", splits=SPLITS, grad_dtype="fp32"
    )
    assert [outcome.status for outcome in outcomes.values()] == ["wrong", "wrong", "ok"]


@pytest.mark.parametrize("clobbered", range(4))
def test_a_step_is_checked_in_all_four_results(measure, clobbered):
    class Clobbers(Reference):
        def grouped_layer_step(self, case, inputs):
            step = super().grouped_layer_step(case, inputs).call
            return lambda first: [each * (1.1 if i == clobbered else 1) for i, each in enumerate(step(first))]

    fields = {"variant": "layer_step", "splits": SPLITS, "bias": True, "grad_dtype": "fp32", "microbatches": 3}
    assert measure(Clobbers, op="grouped", **fields)["Clobbers"].reason.startswith(
        ["y ", "dx ", "dw ", "db "][clobbered]
    )


def test_our_quantizers_are_held_to_every_bit_and_others_to_the_error(measure):
    class Nudged(Provider):
        own, factor = False, 1 + 2**-22

        def quantize_plain(self, case, inputs):
            def call():
                q = quantize(inputs.x, inputs.format, backend="reference")
                return Quantized(q.codes, q.scales * self.factor, q.format)

            return Prepared(call, own_quantizer=self.own)

    class Own(Nudged):
        own = True

    class Coarse(Own):
        factor = 1.03

    outcomes = measure(Nudged, Own, Coarse, op="quantize", variant="plain", m=0)
    assert [outcome.status for outcome in outcomes.values()] == ["wrong", "ok", "wrong"]


def test_a_case_too_large_for_the_device_is_refused_before_it_is_allocated(measure):
    outcome = measure("reference", m=2**24, n=2**20)["reference"]
    assert outcome.status == "oom" and "needs at least" in outcome.reason


def test_real_data_is_repeated_to_fit(measure, tmp_path):
    from safetensors.torch import save_file

    save_file({"x": torch.full((5, 100), 3.5), "w": torch.full((7, 100), 7.0)}, tmp_path / "a#b.safetensors")
    accuracy = measure("reference", data=f"{tmp_path}/a#b.safetensors#0123")["reference"].accuracy
    assert accuracy.format_rel_l2 == accuracy.kernel_max_abs == 0


def test_a_result_that_its_type_cannot_hold_says_so(measure, tmp_path):
    from safetensors.torch import save_file

    save_file({"x": torch.full((1, 1), 3000.0), "w": torch.full((1, 1), 3.0)}, tmp_path / "large.safetensors")
    outcome = measure("reference", recipe="fp16", out_dtype="fp16", data=f"{tmp_path}/large.safetensors#0")["reference"]
    assert outcome.status == "wrong" and "outside the range of torch.float16" in outcome.reason


def test_a_delayed_scales_margin_is_part_of_the_format(measure):
    outcome = measure("gemmexp", recipe="fp8_delayed", edits={"margin": 14}, variant="layer")["gemmexp"]
    assert outcome.status == "ok" and outcome.accuracy.format_rel_l2 > 0.05


def test_all_is_an_ordinary_value_unless_the_provider_lists_values(screen):
    class Plain(Reference):
        def __init__(self, tile, mode):
            pass

    class Lists(Plain):
        def option_values(self, option, case, device):
            return range(64, case.m, 64) if option == "tile" else None

    options = {"tile": "all", "mode": "all"}
    assert (screen(Plain, options).status, screen(Plain, options).listed) == ("ok", {})
    assert screen(Lists, options, m=200).listed == {"tile": [64, 128, 192]}
    assert screen(Lists, options, m=8).status == "unsupported"


def test_a_tensor_that_is_drawn_again_has_its_values_and_memory_of_its_own():
    source = Source("normal", 0, torch.bfloat16, torch.device("cpu"))
    first = source.draw("x", 4, 8)
    source.draw("x", 4, 8).zero_()
    assert first.any() and torch.equal(source.draw("x", 4, 8), first)
    source.forget()
    assert torch.equal(source.draw("x", 4, 8), first)


def test_a_kernel_that_there_is_no_room_to_load_is_out_of_memory():
    assert status_of(RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'")) == "oom"
