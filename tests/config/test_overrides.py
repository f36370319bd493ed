"""The command line as people type it."""

import re
import shlex
import sys

import pytest

from gemmexp.config.compose import Composer
from gemmexp.config.library import GROUPS, Library
from gemmexp.planning.command import rerun_command
from gemmexp.planning.plan import checked, plan
from gemmexp.spec.errors import InputError

NEED_FILES = ("hf", "csv", "checkpoint")
SELF_CONTAINED = [(group, name) for group in GROUPS for name in Library().names(group) if name not in NEED_FILES]


@pytest.mark.parametrize(("group", "name"), SELF_CONTAINED)
def test_every_shipped_file_composes_under_its_own_name(compose, group, name):
    job = compose(f"{group}={name}", "hydra.mode=RUN")
    settings = job.settings
    if group == "provider":
        assert list(settings.provider) == [name]
    else:
        assert (job.experiment if group == "experiment" else getattr(settings, group).name) == name
    assert plan(job)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipie=bf16", "unknown key 'recipie'; did you mean 'recipe'?"),
        ("+recipie=bf16", "did you mean 'recipe'?"),
        ("recipe=fp8_blok", "unknown recipe 'fp8_blok'; did you mean 'fp8_block'?"),
        ("recipe=[bf16,fp8_block]", "-m recipe=bf16,fp8_block"),
        ("recipe=bf16,fp8_block", "add -m"),
        ("recipe=my/recipe/x.yaml", "takes a name, not a path"),
        ("recipe.max_rel_l3=1", "did you mean 'max_rel_l2'?"),
        ("recipe.x.element=e9m9", "recipe.x.element"),
        ("timing.min_samples=500", "is below min_samples"),
        ("~recipe", "replaced but not removed"),
        ("~m", "m needs a value"),
        ("+experiment=deepseek", "did you mean 'deepseek_moe'?"),
        ("provider=[torch,trition]", "did you mean 'triton'?"),
        ("provider.deepgemm.x=1", "unknown selected provider 'deepgemm'"),
        ("provider.torch.fast=1", "write +provider.torch.fast=1"),
        ("provider.torch._sweep_.a=1", "a list of values"),
        ("provider.torch._sweep_.a=[]", "a list of values"),
        ("provider.torch._sweep_={a:[1,2,1]}", "a lists 1 twice"),
        ("provider.torch._sweep_={" + ",".join(f"{a}:[1,2]" for a in "abcdefghi") + "}", "512 combinations"),
        ("provider.torch.python=/tmp", "/tmp is not an executable file"),
        ("provider=[] baseline=false", "nothing to measure"),
        ("m=0", "m: should be greater than or equal to 1, not 0"),
        ("m=1.5", "m: should be a valid integer"),
        ("m=true", "should be a number"),
        ("m=010", "010 is ambiguous"),
        ("m=[4,096]", "096 is ambiguous"),
        ("m=[]", "at least one value"),
        ("m=", "needs a value"),
        ("m=[1,", "check its brackets"),
        ("m=2147483648", "below 2^31"),
        ("m=${nothing}", "'nothing' not found"),
        ("n=128", "shapes=[NAME:N:K]"),
        ("shapes=[up:128]", "should be NAME:N:K"),
        ("shapes=[a:1:2,a:3:4]", "named 'a'"),
        ("layers=[sqare]", "did you mean 'square'?"),
        ("variant=matmull", "did you mean 'matmul'?"),
        ("variant=wgrad", "wgrad is a variant of op=grouped"),
        ("groups=8", "set op=grouped"),
        ("op=quantize splits=[1,2]", "set op=grouped"),
        ("model=hf", "model=hf needs model.path=FILE"),
        ("model.path=config.json", "needs model=hf"),
        ("model=csv model.pth=a.csv", "did you mean 'path'?"),
        ("model=csv model.path=nowhere.csv", "nowhere.csv: No such file"),
        ("model=mixtral_8x7b m=2147483647", "below 2^31"),
        ("data=outlier", "did you mean 'outliers'?"),
        ("op=conv", "unknown op 'conv'"),
        ("routing=even", "choose from uniform, random, zipf"),
        ("splits=[0,0]", "add up to 0"),
        ("splits=[1,-1]", "greater than or equal to 0"),
        ("op=grouped splits=[1,2] m=4", "leave m out"),
        ("op=grouped splits=[1,2] routing=zipf", "give one of them"),
        ("tp=3", "tp=3 does not divide n=4096"),
        ("ep=2", "has no experts"),
        ("+experiment=deepseek_moe ep=257", "more than the 256 experts"),
        ("recipe=bf16 out_dtype=fp16", "leave out_dtype out"),
        ("device=gpu", "should be auto, cpu, cuda"),
        ("device=[cuda:0,cuda:0]", "listed twice"),
        ("device=[cpu,cuda:0]", "cannot hold 'cpu'"),
        ("timeout_s=0", "timeout_s: should be greater than 0"),
        ("hydra.swep.dir=x", "did you mean 'sweep'?"),
    ],
)
def test_bad_input_names_its_cause_on_one_line(compose, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        compose(*overrides.split())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("written", "exact"),
    [
        ("Recipe=FP8-Sub-Channel", "recipe=fp8_sub_channel"),
        ("recipe=bf16.yaml", "recipe=bf16"),
        ("+recipe=bf16", "recipe=bf16"),
        ("experiment=smoke", "+experiment=smoke"),
        ("provider=Torch", "provider=[torch]"),
        ("M=[16, 16]", "m=16"),
        ("m=4_096", "m=4096"),
        ("shapes=[a:1:2]", "shapes=a:1:2"),
        ("device=CUDA:1", "device=[cuda:1]"),
        ("output-dir=x", "output_dir=x"),
    ],
)
def test_other_spellings_mean_the_same(compose, written, exact):
    assert compose(written).settings == compose(exact).settings


@pytest.mark.parametrize("name", ["café", "up(1)", "a=b", "two words"])
def test_names_need_no_quotes(compose, name):
    settings = compose(f"shapes=[{name}:16:32]", f"output_dir=/data/{name}").settings
    assert (settings.shapes[0].name, settings.shapes[0].n, settings.output_dir) == (name, 16, f"/data/{name}")


def test_a_list_of_integers_can_be_interpolated(compose):
    assert compose("op=grouped", "groups=[2, 4]", "m=${groups}").settings.m == (2, 4)


def test_the_command_line_beats_the_experiment(compose):
    settings = compose("recipe=bf16", "groups=2", "provider=reference", "+experiment=deepseek_moe").settings
    assert (settings.recipe.name, settings.groups, list(settings.provider)) == ("bf16", (2,), ["reference"])
    assert settings.cpu_only == ()


def test_an_edited_recipe_does_not_keep_the_plain_name(compose):
    assert re.fullmatch(r"fp8_block\+[0-9a-f]{6}", compose("recipe.x.element=e5m2").settings.recipe.name)
    assert compose("recipe.x.element=e4m3").settings.recipe.name == "fp8_block"


def test_a_sweep_is_the_product_of_its_values():
    jobs = checked(Composer().jobs(["recipe=bf16,fp8_block", "m=range(1,3)"], multirun=True))
    found = [(job.settings.recipe.name, *job.settings.m) for job in jobs]
    assert found == [("bf16", 1), ("bf16", 2), ("fp8_block", 1), ("fp8_block", 2)]


def test_too_much_is_refused_before_it_is_built(compose):
    with pytest.raises(InputError, match="limit of 1000 jobs"):
        checked(Composer().jobs(["m=range(1,1000000000)"], multirun=True))
    values = str(list(range(1, 401)))
    with pytest.raises(InputError, match="160,000 cases"):
        compose("op=grouped", f"m={values}", f"groups={values}")


def test_a_providers_name_in_a_key_has_any_case(compose):
    files = {"provider/mine.yaml": "Mine: {_target_: my.Mine, tile: 1, warps: 1}", "provider/broken.yaml": "a: ["}
    files["experiment/e.yaml"] = "defaults: [{provider: mine}]\nprovider: {MINE: {warps: 8}}"
    job = compose("experiment=e", "provider.mine.tile=64", files=files)
    assert job.settings.provider["Mine"].options == {"tile": 64, "warps": 8}


def test_a_range_is_not_offered_as_a_list(compose):
    with pytest.raises(InputError, match=r"add -m to sweep them$"):
        compose("m=range(1,20)")


def test_a_shape_that_yaml_takes_for_a_mapping_is_a_shape(compose):
    (shape,) = compose("experiment=e", files={"experiment/e.yaml": "shapes:\n- up: 64:128"}).settings.shapes
    assert (shape.name, shape.n, shape.k) == ("up", 64, 128)


@pytest.mark.parametrize("text", ["defaults: [other]", "m: ${seed}\nseed: ${m}"])
def test_a_circle_names_its_file(compose, text):
    with pytest.raises(InputError, match=r"experiment/e\.yaml: "):
        compose("experiment=e", files={"experiment/e.yaml": text, "experiment/other.yaml": "defaults: [e]"})


@pytest.mark.parametrize("tag", ["7", "1.10", "007", "true", "before the fix", "é(1)"])
def test_a_tag_is_kept_as_it_was_typed(compose, tag):
    assert compose(f"tag={tag}").settings.tag == tag


def test_a_rows_command_runs_its_own_combination_alone(compose):
    files = {"provider/mine.yaml": "_target_: a.B\nwarps: 4\n_sweep_: {tile: [[64, 8], {m: '1'}]}"}
    job = compose("provider=mine", "provider.mine._sweep_.order=[row,col]", files=files)
    mine, (planned,) = job.settings.provider["mine"], plan(job)
    assert (mine.options, mine.sweep) == ({"warps": 4}, {"tile": [[64, 8], {"m": "1"}], "order": ["row", "col"]})
    for tile in mine.sweep["tile"]:
        command = rerun_command(job, planned, planned.labels[0], "mine", {"tile": tile, "order": "col"})
        again = compose(*shlex.split(command)[5:]).settings.provider["mine"]
        assert (again.options, again.sweep) == ({"warps": 4, "tile": tile, "order": "col"}, {})


@pytest.mark.parametrize(
    "files",
    [
        {"provider/mine.yaml": "_target_: a.B\n_sweep_: {tile: [64, 128]}", "experiment/e.yaml": "m: 1"},
        {"provider/mine.yaml": "mine: {_target_: a.B, _sweep_: {tile: [64, 128]}}", "experiment/e.yaml": "m: 1"},
        {"provider/mine.yaml": "_target_: a.B", "experiment/e.yaml": "provider: {mine: {_sweep_: {tile: [64, 128]}}}"},
    ],
)
def test_an_option_that_is_only_swept_is_overridden_without_a_plus(compose, files):
    mine = compose("+experiment=e", "provider=mine", "provider.mine.tile=32", files=files).settings.provider["mine"]
    assert (mine.options, mine.sweep) == ({"tile": 32}, {})
    with pytest.raises(InputError, match="unknown option 'tiles'"):
        compose("+experiment=e", "provider=mine", "provider.mine.tiles=32", files=files)


def test_a_providers_python_is_no_option_and_keeps_its_link(compose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python").symlink_to(sys.executable)
    torch = compose("provider.torch.python=python").settings.provider["torch"]
    assert (torch.python, torch.options) == (str(tmp_path / "python"), {})
