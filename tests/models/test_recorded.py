"""Files that other programs record: TunableOp's lists, batched GEMMs and expert loads."""

import json
import shlex

import pytest

from gemmexp.planning.command import rerun_command
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError

TUNED = """Validator,PT_VERSION,2.9.0
Validator,CUDA_VERSION,12080
GemmTunableOp_BFloat16_TN,tn_768_24_256,Default,0.011
GemmAndBiasTunableOp_BFloat16_TN,tn_768_8_256_ld_256_256_768,Gemm_Hipblaslt_1,0.01
"""
UNTUNED = """ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_64_16_32_ld_32_32_64_rw_0_bias_None
GemmStridedBatchedTunableOp_Half_NN,nn_64_5_128_B_3_ld_64_128_64
GemmStridedBatchedTunableOp_Half_NN,nn_64_5_128_B_3_ld_64_128_64
"""


@pytest.fixture
def listed(compose, tmp_path):
    return lambda text, *more: compose("model=csv", f"model.path={tmp_path}/a.csv", *more, files={"a.csv": text})


@pytest.fixture
def routed(compose, tmp_path):
    def routed(text, *overrides, layer=""):
        sizes = overrides or ("op=grouped", "shapes=[up:256:128]")
        return compose("m=40", *sizes, f"routing={tmp_path}/loads{layer}", files={"loads": text})

    return routed


def _cases(job):
    return [(each.case.m, each.case.n, each.case.k, each.case.splits) for each in plan(job)]


def _splits(job, shrunk=False):
    return [list(each.case.splits) for each in plan(job, shrunk)]


def _repeats(job, compose, shrunk=False):
    for each in plan(job, shrunk):
        again = compose(*shlex.split(rerun_command(job, each, each.labels[0], "baseline"))[5:])
        assert [other.case_id for other in plan(again, shrunk)] == [each.case_id]


def test_tunableop_lists_are_column_major(listed):
    assert _cases(listed(TUNED)) == [(24, 768, 256, ()), (8, 768, 256, ())]
    assert _cases(job := listed(UNTUNED)) == [(16, 64, 32, ()), (15, 64, 128, (5, 5, 5))]
    assert job.settings.model.warnings == ("the list's nn GEMMs are measured in a linear layer's layout, tn",)
    for text, cause in [(TUNED + "GemmTunableOp_Half_TN,tn_8_8", "line 5"), (TUNED[:27], "no GEMMs")]:
        with pytest.raises(InputError, match=cause):
            listed(text)


@pytest.mark.parametrize("op", ["op=gemm", "op=grouped"])
def test_a_batch_is_equal_groups_whatever_the_routing(listed, compose, op):
    job = listed("Batch size,M,N,K\n4,32,256,512\n12,32,256,512\n", op, "routing=zipf")
    assert _cases(job) == [(128, 256, 512, (32,) * 4), (384, 256, 512, (32,) * 12)]
    assert _splits(job, shrunk=True) == [[32] * 4, [32] * 6]
    _repeats(job, compose)
    _repeats(job, compose, shrunk=True)


def test_a_batch_of_one_and_an_operand_called_b_are_single_gemms(listed):
    assert _cases(listed("B,M,N,K\n1,2,3,4")) == _cases(listed("M,N,K,A,B\n2,3,4,fp8,fp8")) == [(2, 3, 4, ())]
    for cell, cause in {"5000": "line 3: a batch of 5000", "#DIV/0!": "line 3: batch: '#DIV/0!'"}.items():
        with pytest.raises(InputError, match=cause):
            listed(f"B,N,K\n2,3,4\n{cell},3,4")


@pytest.mark.parametrize(
    "text",
    [
        '{"model": "x", "counts": [[900, 0, 2700, 400], [0, 0, 0, 0], [100, 1500, 2400, 0]]}',
        '{"logical_count": [[[4, 0, 27, 0], [1, 5, 4, 0]], [[5, 0, 0, 4], [0, 10, 20, 0]]]}',
        '{"layer_10": [0.025, 0.375, 0.6, 0], "layer_2": {"0": 9, "2": 27, "3": 4}}',
        "9,0,27,4\n1,15,24,0\n",
        "Loads of March,,,\n,,,\n9,0,27,4\n1,15,24,0\n",
        ",Loads,,\n9,0,27,4\n1,15,24,0\n",
        "sep=;\n9;0;27;4\n1;15;24;0\n",
        "Loads of 3 March\nLayer;0;1;2;3\n7;9;0;27;4\n\n8;1;15;24;0\n",
        ",0,1,2,3\n0,9,0,27,4\n1,1,15,24,0\n",
        "0,1,2,3\n9,0,27,4\n1,15,24,0\n",
        "Loads\n0;1;2;3;\n9;0;27;4;\n1;15;24;0;\n",
        "0.0,1.0,2.0,3.0\n9.0,0.0,27.0,4.0\n1.0,15.0,24.0,0.0\n",
        "0,9,0,27,4\n1,0,0,0,0\n2,1,15,24,0\n",
        "e3;e2;e1;e0;note\n400;2.700;0;900;warm\n0;2.400;1.500;100;\n",
        "e0 e1 e2 e3\n9 0 27 4\n1 15 24 0\n",
        "expert,layer,tokens\n0,0,9\n2,0,27\n3,0,4\n0,1,1\n1,1,15\n2,1,24\n",
    ],
)
def test_recorded_loads_are_scaled_to_the_rows(routed, text):
    assert _splits(routed(text)) == [[9, 0, 27, 4], [1, 15, 24, 0]]


@pytest.mark.parametrize(
    ("text", "splits"),
    [
        (",0\n0,10\n1,0\n2,30\n", [[10, 0, 30]]),
        ("0,1,2,3,4\n", [[0, 4, 8, 12, 16]]),
        ("0,1\n1,1\n", [[0, 40], [20, 20]]),
    ],
)
def test_only_labels_are_left_out_of_the_loads(routed, text, splits):
    assert _splits(routed(text)) == splits


def test_recorded_loads_by_layer_by_rank_and_in_a_model(routed, compose):
    loads = json.dumps([[1, 1, 1, 0, 0, 0, 0, 0], [1, 1, 0, 0, 9, 3, 6, 2]])
    assert _splits(routed(loads, layer=":0")) == [[14, 13, 13, 0, 0, 0, 0, 0]]
    job = routed(loads, "model=mixtral_8x7b", "layers=[experts_down]", "tp=2", "ep=2", layer=":1")
    assert _splits(job) == [[18, 6, 12, 4]]
    _repeats(job, compose)
    many = routed(json.dumps([3, 1] * 8 + [0] * 16))
    assert _splits(many, shrunk=True) == [[10] * 4 + [0] * 4]
    _repeats(many, compose, shrunk=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2], [1, 2, 3]]", "2 to 3 experts"),
        ("[0, 0]", "no loads"),
        ("", "no loads"),
        ("[1, -2]", "-2 is not a number of tokens"),
        ("[1, NaN]", "nan is not"),
        ("1,2\n3,x", "'x' is not"),
        ("1,2\n#REF!,3", "'#REF!' is not"),
        ("layer,expert\n0,1", "but none of count"),
        ("Loads by layer\n9 0 27 4\n1 15 24 0", "fewer columns than its rows"),
        ("e0,e1\n0,9,27\n1,15,24", "fewer columns than its rows"),
        ("e0;e1\n9.000;0", "'9.000' is ambiguous"),
        ("[\n1, 2,]", "line 2: this is not JSON"),
        ('{"a": [1], "b": [2]}', "none of its keys"),
        ("[1, 2, 3]", "has 3 experts, and layer 'experts_gate_up' has 8"),
    ],
)
def test_loads_that_cannot_be_used_are_refused(routed, text, cause):
    with pytest.raises(InputError, match=cause):
        routed(text, "model=mixtral_8x7b")
