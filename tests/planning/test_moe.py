import shlex
from random import Random

import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.command import rerun_command
from gemmexp.planning.ops import flops, nbytes
from gemmexp.planning.plan import plan
from gemmexp.planning.routing import capped
from gemmexp.spec.errors import InputError

BY_HAND = "op=moe shapes=[mine:256:512]"


def job(overrides):
    (found,) = Composer().jobs(shlex.split(overrides))
    return found


def sizes(overrides):
    cases = [planned.case for planned in plan(job(overrides))]
    return [(case.m, case.n, case.k, case.groups, case.top_k, sum(case.splits), case.activation) for case in cases]


def test_the_experiments_are_the_models_own_layers():
    models = ["qwen3_30b_a3b", "qwen3_235b_a22b ep=8", "deepseek_v3 ep=8", "mixtral_8x7b tp=2"]
    assert sizes("+experiment=moe_serving m=16") == [sizes(f"op=moe m=16 model={model}")[0] for model in models]
    assert sizes("+experiment=moe_training") == [
        (8192, 768, 2048, 128, 8, 65536, "swiglu"),
        (8192, 2048, 7168, 8, 8, 65536, "swiglu"),
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("op=moe model=mixtral_8x7b tp=2 m=5", (5, 7168, 4096, 8, 2, 10, "swiglu")),
        ("op=moe model=deepseek_v3 tp=8 ep=8 m=5", (5, 2048, 7168, 32, 8, 5, "swiglu")),
        ("op=moe model=gpt_oss_120b m=5", (5, 2880, 2880, 128, 4, 20, "swiglu_clamped")),
        ("op=moe model=gpt_oss_120b m=5 top_k=2 activation=ReLU2", (5, 2880, 2880, 128, 2, 10, "relu2")),
        ("+experiment=moe_serving layers=deepseek_v3 m=5 ep=16", (5, 2048, 7168, 16, 8, 40, "swiglu")),
        (f"{BY_HAND} groups=2 top_k=4 m=5", (5, 256, 512, 2, 4, 20, "swiglu")),
        (f"{BY_HAND} splits=[3,0,4] top_k=2", (4, 256, 512, 3, 2, 7, "swiglu")),
        (f"{BY_HAND} splits=[3,0,4] top_k=2 m=50", (50, 256, 512, 3, 2, 7, "swiglu")),
    ],
)
def test_sizes(overrides, expected):
    assert sizes(overrides) == [expected]


def test_work_counts_the_local_rows_and_the_busy_experts():
    common = f"{BY_HAND} splits=[3,0,4] top_k=2 m=50 recipe=bf16 variant=[layer_fwd,layer_step]"
    gated, step, plain, _ = (each.case for more in ("", " activation=relu2") for each in plan(job(common + more)))
    assert (flops(gated), flops(step), flops(plain)) == tuple(each * 256 * 512 * 7 for each in (6, 18, 4))
    assert nbytes(gated) == 2 * (2 * 3 * 256 * 512 + (7 + 50) * 512) + 8 * 100


def test_no_expert_gets_a_token_twice_where_there_are_enough():
    random = Random(0)
    for _ in range(200):
        splits, tokens = [random.randrange(30) for _ in range(random.randint(1, 6))], random.randint(1, 25)
        found = capped(splits, tokens)
        assert sum(found) == sum(splits) and all(a >= min(b, tokens) for a, b in zip(found, splits, strict=True))
        assert max(found) <= tokens if sum(splits) <= tokens * len(splits) else found == tuple(splits)
    assert max(plan(job("op=moe model=mixtral_8x7b m=100 routing=zipf top_k=4"))[0].case.splits) == 100


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        "+experiment=moe_serving m=[1,300]",
        "+experiment=moe_training",
        "op=moe model=gpt_oss_120b tp=4 ep=4 routing=zipf",
        f"{BY_HAND} splits=[3,0,4] top_k=2 m=50",
    ],
)
def test_a_rows_command_plans_its_case(overrides, shrunk):
    for planned in plan(whole := job(overrides), shrunk):
        command = rerun_command(whole, planned, planned.labels[0], "gemmexp").removeprefix("python -m gemmexp ")
        assert [each.case for each in plan(job(command), shrunk)] == [planned.case]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("op=moe model=llama2_7b", "op=moe needs routed experts"),
        (f"{BY_HAND} groups=4", "shape 'mine' lacks top_k"),
        (f"{BY_HAND} splits=[30,4] top_k=2 m=5", "more than the 10 choices"),
        ("op=moe model=mixtral_8x7b activation=gelu", "did you mean 'geglu'"),
        ("op=moe model=mixtral_8x7b top_k=0", "top_k"),
        ("op=moe model=mixtral_8x7b tp=3", "tp=3 does not divide n=14336"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        plan(job(overrides))
