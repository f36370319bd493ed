import shlex

import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.command import rerun_command
from gemmexp.planning.ops import OPS, flops, least_memory, nbytes
from gemmexp.planning.plan import plan
from gemmexp.planning.sizes import shrink_m
from gemmexp.spec.errors import InputError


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


def test_ranks_that_repeat_whole_experts_are_warned_of():
    cases = plan(_job("model=mixtral_8x7b", "layers=[experts_down]", "tp=8", "ep=[1,2,8]"))
    labels = [label for planned in cases for label in planned.labels]
    assert [label.shard.ep for label in labels if "repeat whole experts" in str(label.warnings)] == [2]


def test_flops_count_the_rows_of_given_splits():
    (case,) = _cases("op=grouped", "splits=[162,0,2577,446,0,83]", "variant=wgrad", "shapes=w:256:512")
    assert (case.m, case.groups, flops(case)) == (3268, 6, 2 * 3268 * 256 * 512)


def test_a_typed_shape_is_in_no_model():
    (planned,) = plan(_job("shapes=w:256:512"))
    columns = planned.columns(planned.labels[0])
    assert (columns["model"], columns["layer_count"]) == (None, None)


def test_ops_may_share_a_variants_name(monkeypatch):
    monkeypatch.setitem(OPS["quantize"].variants, "matmul", OPS["quantize"]["plain"])
    (case,) = _cases("op=quantize", "variant=matmul", "shapes=w:256:512")
    assert (case.op, case.variant) == ("quantize", "matmul")


def test_case_ids_never_change():
    ids = [planned.case_id for planned in plan(_job("+experiment=deepseek_moe", "ep=64", "routing=[uniform,zipf]"))]
    assert [ids[0], ids[3], ids[4]] == ["cae648038445ff50d", "cfdd2ae45b8c25188", "cc33f7c9fd918bd65"]


def test_a_case_id_follows_the_work_and_no_label():
    def case_id(*overrides):
        return plan(_job("op=grouped", "shapes=a:128:256", "m=8", "groups=2", *overrides))[0].case_id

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
    cases = _cases("op=grouped", "model=deepseek_v3_experts", "tp=8", "ep=[1,8]")
    assert [(case.n, case.k, case.groups) for case in cases] == [(256, 7168, 256), (2048, 7168, 32)]


def test_shrinking_keeps_the_experts_and_the_alignment_and_says_what_it_did():
    for planned in plan(_job("+experiment=deepseek_moe"), shrunk=True):
        case = planned.case
        assert case.m < 65536 and case.groups in (4, 8) and sum(case.splits) == case.m
        assert case.n % 128 == case.k % 128 == 0
        assert f"m 65536 -> {case.m}, n 2048 -> {case.n}, k 7168 -> {case.k}" in planned.labels[0].warnings[0]


def test_typed_sizes_are_not_shrunk():
    sizes = ("m=5000", "shapes=a:4096:4096", "groups=64", "microbatches=9")
    (case,) = _cases("op=grouped", "variant=layer_step", *sizes, shrunk=True)
    assert (case.m, case.n, case.k, case.groups, case.microbatches) == (5000, 4096, 4096, 64, 9)


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        ["+experiment=deepseek_moe", "variant=layer_step", "routing=zipf", "seed=3"],
        ["+experiment=smoke", "op=grouped", "splits=[3,0,9]", "variant=wgrad"],
        ["model=deepseek_v3_experts", "tp=[1,2]"],
        ["model=mixtral_8x7b", "layers=[o,router,experts_down]", "variant=layer", "tp=8", "ep=4", "recipe.name=r"],
        ["model=mixtral_8x7b", "layers=[o,router,experts_down]", "op=grouped", "groups=3"],
        ["+experiment=fp8_quantize", "variant=dual"],
        ["+experiment=block_sparse_moe", "variant=route", "routing=zipf"],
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


def _rows(*overrides, shrunk=False):
    return [planned.columns(label) for planned in plan(_job(*overrides), shrunk) for label in planned.labels]


@pytest.mark.parametrize(
    ("experiment", "cases", "rows"),
    [
        ("deepseek_dense", 9 * 11, 13 * 11),
        ("llama70b_int4", 40, 40),
        ("llama_fp8", 12, 12),
        ("fp8_quantize", 12, 12),
        ("deepseek_moe_decode", 16, 16),
        ("block_sparse_moe", 28, 28),
    ],
)
def test_an_experiment_keeps_every_row_when_it_is_shrunk(experiment, cases, rows):
    assert len(_cases(f"+experiment={experiment}")) == cases
    for shrunk in (False, True):
        found = _rows(f"+experiment={experiment}", shrunk=shrunk)
        assert len({(row["case_id"], row["layer"]) for row in found}) == len(found) == rows
    assert max(max(row["m"] or 0, row["n"], row["k"]) for row in found) <= 1024


@pytest.mark.parametrize("values", [[1, 1024, 1025, 3000, 4096], range(128, 12800, 128), range(1, 3000)])
def test_shrunk_values_of_m_stay_distinct_and_in_order(values):
    shrunk = [after for _, after in sorted(shrink_m(values).items())]
    assert shrunk == sorted(set(shrunk))
    assert all(1 <= after <= min(before, max(1024, len(values))) for before, after in zip(values, shrunk, strict=True))


def test_dense_and_quantize_cases_leave_out_what_does_not_apply():
    (dense,) = _rows("routing=[uniform,zipf]")
    assert (dense["op"], dense["variant"], dense["m"]) == ("gemm", "matmul", 4096)
    (matrix,) = _rows("op=quantize", "m=[1,2]")
    assert matrix["m"] is matrix["tokens"] is None
    assert {row[name] for row in (dense, matrix) for name in ("groups", "routing", "splits")} == {None}


def test_a_typed_op_displaces_the_experiments_variants_and_experts():
    assert [case.variant for case in _cases("+experiment=deepseek_moe", "op=quantize")] == ["plain"]


@pytest.mark.parametrize(("tp", "ep", "rows", "groups"), [(8, 1, 128, 256), (8, 8, 16, 32), (1, 32, 128, 8)])
def test_routed_experts_become_grouped_cases_of_their_share_of_the_tokens(tp, ep, rows, groups):
    found = _rows("model=deepseek_v3", "layers=experts_down", "variant=[matmul,layer]", "m=16", f"tp={tp}", f"ep={ep}")
    assert [(row["op"], row["variant"]) for row in found] == [("grouped", "fwd"), ("grouped", "layer_fwd")]
    assert {(row["tokens"], row["m"], row["groups"], row["microbatches"]) for row in found} == {
        (16, rows, groups, None)
    }


def test_token_counts_that_give_the_same_rows_share_a_case_and_keep_their_rows():
    (planned,) = plan(_job("model=mixtral_8x7b", "layers=experts_down", "m=[1,2]", "tp=8", "ep=8"))
    assert (planned.case.m, [label.tokens for label in planned.labels]) == (1, [1, 2])


@pytest.mark.parametrize(("out_dtype", "recipe"), [("null", "bf16"), ("fp16", "fp16")])
def test_the_router_and_lm_head_stay_in_16_bits(out_dtype, recipe):
    rows = _rows("model=gpt_oss_120b", f"out_dtype={out_dtype}")
    assert {row["layer"]: row["recipe"] for row in rows if row["recipe"] != "fp8_block"} == {
        "router": recipe,
        "lm_head": recipe,
    }


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ([], [(65536, 64), (32768, 64), (8192, 64), (8192, 4)]),
        (["m=512", "ep=2"], [(512, 32), (512, 32), (512, 32), (512, 2)]),
        (["groups=8"], [(65536, 8), (32768, 8), (8192, 8), (8192, 8)]),
        (["splits=[5,0,2]"], [(7, 3)] * 4),
    ],
)
def test_each_block_sparse_shape_has_its_own_tokens_and_experts_unless_they_are_typed(overrides, sizes):
    cases = _cases("+experiment=block_sparse_moe", "variant=down_fwd", *overrides)
    assert [(case.m, case.groups) for case in cases] == sizes
    assert [(case.k, case.n) for case in cases] == [(512, 2048), (768, 3072), (1024, 4096), (4096, 16384)]


def test_block_sparse_work_counts_no_padding():
    fwd, wgrad, route = _cases(
        "op=block_sparse", "variant=[up_fwd,up_wgrad,route]", "splits=[5,0,2]", "shapes=a:256:64"
    )
    assert [flops(case) for case in (fwd, wgrad, route)] == [2 * 7 * 256 * 64] * 2 + [0]
    assert [nbytes(case) for case in (fwd, wgrad)] == [2 * (7 * (256 + 64) + experts * 256 * 64) for experts in (2, 3)]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("ep=8", "more than the 4 experts of a layer"),
        ("model.top_k=8", "more than the 4 experts"),
        ("+model.layers.hidden_512.routed=true", "'hidden_4096' has experts, so it must be routed"),
    ],
)
def test_a_layers_own_experts_are_checked(override, words):
    with pytest.raises(InputError, match=words):
        _cases("+experiment=block_sparse_moe", override)
