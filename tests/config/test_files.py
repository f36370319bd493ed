"""Config files as people save them."""

import re

import pytest

from gemmexp.spec.errors import InputError

BODY = "defaults:\n  - override /recipe: bf16\nm: [16, 32]\nshapes: [café:16:32]\n"
EXPERIMENT = f"# @package _global_\n{BODY}"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(EXPERIMENT, id="plain"),
        pytest.param(EXPERIMENT.encode("utf-8-sig"), id="bom"),
        pytest.param(EXPERIMENT.encode("utf-16"), id="utf-16"),
        pytest.param(EXPERIMENT.encode("cp1252"), id="windows-1252"),
        pytest.param(EXPERIMENT.replace("\n", "\r\n"), id="crlf"),
        pytest.param(f"# Mine.\n{EXPERIMENT}", id="comment-first"),
        pytest.param(BODY, id="no-package-line"),
        pytest.param(f"---\n{BODY}...\n", id="document-marks"),
        pytest.param(BODY.replace("  -", "\N{NO-BREAK SPACE} -"), id="pasted"),
        pytest.param(BODY.replace("override /", ""), id="no-override"),
        pytest.param("Recipe: BF16\nM: [16, 32]\nshapes: café:16:32", id="group-as-key"),
    ],
)
def test_an_experiment_means_what_it_says(compose, content):
    settings = compose("+experiment=mine", files={"experiment/mine.yaml": content}).settings
    assert (settings.recipe.name, settings.m, settings.shapes[0].name) == ("bf16", (16, 32), "café")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("microbatch: 2", "unknown key 'microbatch'; did you mean 'microbatches'?"),
        ("m: 010", "010 is ambiguous"),
        ("m: 0x128", "in decimal, not '0x128'"),
        ("m: 16:32", "[16, 32], not '16:32'"),
        ("layers: no", "booleans unless quoted"),
        ("variant: [matmul, bwd]", "unknown gemm variant 'bwd'"),
        ("m: 1\nm: 2", "line 2: 'm' is given twice"),
        ("m:\n\t- 1", "line 2: indent with spaces"),
        ("```yaml\nm: 1\n```", "line 1: remove the Markdown code fence"),
        ("op:", "op needs a value"),
        ("m:16", "a space after each colon"),
        ("m: 1\n---\nm: 2", "2 YAML documents"),
        ("recipe: {max_rel_l2: 1}", "cannot edit a recipe's fields"),
        ("recipe: [bf16, fp8_block]", "a job has one recipe"),
        ("defaults: [{override /recipe: bf17}]", "did you mean 'bf16'?"),
        ("provider: {torch: 3}", "provider.torch"),
        ("m: !!python/name:os.getcwd", "could not determine a constructor"),
        (b"m: 1\0", "binary data"),
        pytest.param("#" * 2**20 + "\nm: 1", "limit of 1 MB", id="large"),
        pytest.param(ALIAS_BOMB, "with its aliases written out", id="aliases"),
        pytest.param("m: " + "[" * 50 + "]" * 50, "nested more than", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(compose, content, message):
    with pytest.raises(InputError, match=rf"experiment/mine\.yaml.*{re.escape(message)}"):
        compose("+experiment=mine", files={"experiment/mine.yaml": content})


def test_yaml_1_1_numbers_stay_text(compose):
    shapes = compose("+experiment=mine", files={"experiment/mine.yml": "shapes: [16:32]"}).settings.shapes
    assert (shapes[0].n, shapes[0].k) == (16, 32)


def test_a_file_named_like_a_built_in_one_does_not_silently_lose(compose):
    with pytest.raises(InputError, match="same name as the built-in recipe 'bf16'; rename it"):
        compose("recipe=bf16", files={"recipe/bf16.yaml": "x: {element: fp16}"})


def test_a_file_outside_its_group_is_pointed_to(compose):
    with pytest.raises(InputError, match=r"mine\.yaml belongs in .*provider"):
        compose("provider=mine", files={"mine.yaml": "mine: {_target_: a.B}"})


def test_a_copied_recipe_with_other_fields_does_not_keep_the_name(compose):
    copy = "name: bf16\nx: {element: fp16}\nw: {element: fp16}\ndy: {element: fp16}"
    assert compose("recipe=mine", files={"recipe/mine.yaml": copy}).settings.recipe.name.startswith("bf16+")


def test_options_of_a_deselected_provider_are_ignored(compose):
    files = {"experiment/mine.yaml": "provider: {torch: {fast: true}}"}
    assert compose("+experiment=mine", files=files).settings.provider["torch"].options == {"fast": True}
    assert list(compose("+experiment=mine", "provider=reference").settings.provider) == ["reference"]


@pytest.mark.parametrize("content", ["tiled: {_target_: a.B}", "provider: {tiled: {_target_: a.B}}"])
def test_a_deselected_provider_is_known_however_its_file_is_written(compose, content):
    files = {
        "provider/mine.yaml": content,
        "provider/broken.yaml": "a: [",
        "experiment/e.yaml": "provider: {tiled: {tile: 2}}",
    }
    assert list(compose("+experiment=e", files=files).settings.provider) == ["gemmexp", "torch"]


def test_options_of_a_misspelt_provider_are_not_ignored(compose):
    with pytest.raises(InputError, match=r"mine\.yaml.*did you mean 'torch'"):
        compose("+experiment=mine", files={"experiment/mine.yaml": "provider: {torhc: {fast: true}}"})


@pytest.mark.parametrize("content", ["mine: {_target_: a.B, tile: 64}", "_target_: a.B\ntile: 64"])
def test_a_providers_other_keys_are_its_options(compose, content):
    job = compose("provider=[torch,mine]", "provider.mine.tile=128", files={"provider/mine.yaml": content})
    assert (job.settings.provider["mine"].target, job.settings.provider["mine"].options) == ("a.B", {"tile": 128})


def test_two_files_cannot_share_a_providers_name(compose):
    with pytest.raises(InputError, match=r"mine\.yaml.*'torch'.*rename"):
        compose("provider=[torch,mine]", files={"provider/mine.yaml": "torch: {_target_: a.B}"})


def test_an_experiment_can_build_on_another(compose):
    files = {"experiment/mine.yaml": "defaults: [deepseek_moe]\nprovider: [torch]\nm: 8"}
    settings = compose("+experiment=mine", files=files).settings
    assert (settings.m, settings.ep, list(settings.provider)) == ((8,), (64, 32), ["torch"])


def test_a_mistake_in_a_parent_experiment_names_the_parent(compose):
    with pytest.raises(InputError, match=r"b\.yaml: m: "):
        compose("+experiment=a", files={"experiment/a.yaml": "defaults: [b]\nseed: 1", "experiment/b.yaml": "m: 0"})


def test_experiments_in_a_circle_are_refused(compose):
    with pytest.raises(InputError, match="circle"):
        compose("+experiment=a", files={"experiment/a.yaml": "defaults: [b]", "experiment/b.yaml": "defaults: [a]"})


def test_a_catalog_takes_its_files_name_and_capital_sizes(compose):
    model = compose("model=tiny", files={"model/tiny.yaml": "layers:\n  up: {N: 64, K: 32, Split: N}"}).settings.model
    assert (model.name, model.layers["up"].n, model.layers["up"].split) == ("tiny", 64, "n")
