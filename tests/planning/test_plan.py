import shlex

import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.command import rerun_command
from gemmexp.planning.memory import least_memory
from gemmexp.planning.ops import flops
from gemmexp.planning.plan import plan


def _job(*overrides):
    (job,) = Composer().jobs(overrides)
    return job


def _cases(*overrides, shrunk=False):
    return [planned.case for planned in plan(_job(*overrides), shrunk)]


def test_the_headline_experiment_is_deepseeks_experts_on_one_rank():
    cases = _cases("+experiment=deepseek_moe")
    assert [(case.variant, case.splits) for case in cases] == [
        (variant, (65536 // groups,) * groups)
        for groups in (4, 8)
        for variant in ("fwd", "dgrad", "wgrad", "layer_step")
    ]
    assert {(case.n, case.k, case.recipe.name) for case in cases} == {(2048, 7168, "fp8_block")}
    assert [case.microbatches for case in cases[:4]] == [None, None, None, 32]
    assert flops(cases[3]) == 3 * flops(cases[0]) == 6 * 65536 * 2048 * 7168


def test_flops_count_the_rows_of_given_splits():
    (case,) = _cases("splits=[162,0,2577,446,0,83]", "variant=wgrad", "shapes=w:256:512")
    assert (case.m, case.groups, flops(case)) == (3268, 6, 2 * 3268 * 256 * 512)


def test_case_ids_never_change():
    ids = [planned.case_id for planned in plan(_job("+experiment=deepseek_moe", "ep=64", "routing=[uniform,zipf]"))]
    assert [ids[0], ids[3], ids[4]] == ["cae648038445ff50d", "cfdd2ae45b8c25188", "cc33f7c9fd918bd65"]


def test_a_case_id_follows_the_work_and_no_label():
    def case_id(*overrides):
        return plan(_job("shapes=a:128:256", "m=8", "groups=2", *overrides))[0].case_id

    labels = [
        "shapes=b:128:256",
        "splits=[4,4]",
        "recipe.name=other",
        "timing=warm",
        "microbatches=4",
        "grad_dtype=bf16",
    ]
    assert {case_id(label) for label in labels} == {case_id()}
    work = ["m=9", "groups=4", "seed=1", "bias=true", "data=zeros", "out_dtype=fp16", "recipe=bf16", "variant=dgrad"]
    assert len({case_id(), *map(case_id, work)}) == len(work) + 1


def test_tp_divides_the_split_axis_unless_experts_are_shared_out():
    cases = _cases("model=deepseek_v3_experts", "tp=8", "ep=[1,8]")
    assert [(case.n, case.k, case.groups) for case in cases] == [(256, 7168, 256), (2048, 7168, 32)]


def test_shrinking_keeps_the_experts_and_the_alignment_and_says_what_it_did():
    for planned in plan(_job("+experiment=deepseek_moe"), shrunk=True):
        case = planned.case
        assert case.m < 65536 and case.groups in (4, 8) and sum(case.splits) == case.m
        assert case.n % 128 == case.k % 128 == 0
        assert f"m 65536 -> {case.m}, n 2048 -> {case.n}, k 7168 -> {case.k}" in planned.labels[0].warnings[0]


def test_typed_sizes_are_not_shrunk():
    (case,) = _cases("variant=layer_step", "m=5000", "shapes=a:4096:4096", "groups=64", "microbatches=9", shrunk=True)
    assert (case.m, case.n, case.k, case.groups, case.microbatches) == (5000, 4096, 4096, 64, 9)


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        ["+experiment=deepseek_moe", "variant=layer_step", "routing=zipf", "seed=3"],
        ["+experiment=smoke", "splits=[3,0,9]", "variant=wgrad"],
        ["model=deepseek_v3_experts", "tp=[1,2]"],
        ["shapes=[café (1):128:256]", "recipe.x.element=e5m2"],
    ],
)
def test_a_rows_command_plans_the_same_case_alone(overrides, shrunk):
    job = _job(*overrides)
    for planned in plan(job, shrunk):
        again = _job(*shlex.split(rerun_command(job, planned, planned.labels[0], "torch"))[3:])
        assert [found.case_id for found in plan(again, shrunk)] == [planned.case_id]
        assert list(again.settings.provider) == ["torch"]


def test_memory_counts_the_operands_the_result_and_two_exact_copies_of_it():
    (case,) = _cases("recipe=bf16", "m=10", "shapes=w:20:30")
    assert least_memory(case) == 2 * (10 * 30 + 20 * 30 + 10 * 20) + 2 * 4 * 10 * 20
