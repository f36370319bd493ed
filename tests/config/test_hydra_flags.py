"""Hydra's own flags and settings, in the commands that measure nothing."""

import json

import pytest
import yaml

from gemmexp.cli import main

BOMB = "shapes:\n- aaaaaaaaa\n" + "".join(f"- '{f'${{shapes.{line}}}' * 9}'\n" for line in range(10))


@pytest.fixture
def gemmexp(tmp_path, monkeypatch, capsys):
    """What the command prints, with `files` saved first."""
    monkeypatch.chdir(tmp_path)

    def gemmexp(command, files=None, status=0):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert main(command.split()) == status
        assert not (tmp_path / "outputs").exists()
        return "".join(capsys.readouterr())

    return gemmexp


def planned(text, column="m"):
    return [case[column] for case in json.loads(text)]


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("--cfg job m=1${seed}", "m: 1${seed}"),
        ("--cfg job tag=${hydra:job.name} --resolve", "tag: gemmexp"),
        ("--cfg job --package recipe.name recipe=BF16", "bf16\n"),
        ("--cfg hydra -p hydra.launcher hydra/launcher=slurm", "mem_gb: 64"),
        ("--cfg hydra --resolve output_dir=o", "dir: o/launches/2"),
        ("--info +experiment=smoke", "experiment/smoke"),
        ("--info defaults-tree recipe=s8s4", "recipe: s8s4"),
        ("--hydra-help", "hydra/launcher: "),
        ("-sc install=bash", "complete -o nospace -o default -F hydra_bash_completion gemmexp"),
    ],
)
def test_hydras_flags_print(gemmexp, command, printed):
    assert printed in gemmexp(command)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gemmexp recipe=fp8_r", ["recipe=fp8_rowwise"]),
        ("gemmexp plan --format json m=1 micro", ["microbatches="]),
        ("gemmexp report l", []),
        ("gemmexp --config-dir my +experiment=mi", ["+experiment=mine"]),
    ],
)
def test_tab_completion(gemmexp, monkeypatch, line, offered):
    monkeypatch.setenv("COMP_LINE", line)
    assert gemmexp("-sc query=bash", {"my/experiment/mine.yaml": "m: 1"}).split() == offered


@pytest.mark.parametrize("name", ["config", "mine"])
def test_config_name_starts_from_a_users_file(gemmexp, name):
    files = {f"my/{name}.yaml": "defaults: [config, _self_, {override recipe: bf16}]\nm: 7"}
    plan = gemmexp(f"plan --format json -cd my --config-name {name}", files)
    assert (planned(plan), planned(plan, "recipe")) == ([7], ["bf16"])


def test_a_config_yaml_is_not_ignored(gemmexp):
    assert "--config-name config" in gemmexp("plan -cd my", {"my/config.yaml": "m: 7"}, status=2)


def test_searchpath_adds_a_folder_from_the_command_line_or_the_primary_config(gemmexp):
    files = {"more/experiment/e.yaml": "m: 7", "my/mine.yaml": "hydra: {searchpath: ['file://more']}"}
    for where in ("hydra.searchpath=[file://more]", "-cd my -cn mine"):
        assert planned(gemmexp(f"plan --format json +experiment=e {where}", files)) == [7]


def test_the_command_line_beats_a_files_sweep(gemmexp):
    files = {"my/experiment/e.yaml": "hydra:\n  sweeper:\n    params:\n      M: 1,2\n      seed: range(2)"}
    assert planned(gemmexp("plan --format json -cd my +experiment=e -m", files)) == [1, 1, 2, 2]
    assert planned(gemmexp("plan --format json -cd my +experiment=e -m m=3")) == [3, 3]


def test_a_nested_target_stays_for_the_worker_to_build(gemmexp):
    files = {"my/provider/p.yaml": "_target_: a.B\ntile: {_target_: a.Tile, m: 1}"}
    printed = gemmexp("-cd my provider=p provider.p.tile.m=64 --cfg job -p provider.p.tile", files)
    assert yaml.safe_load(printed) == {"_target_": "a.Tile", "m": 64}


@pytest.mark.parametrize(
    ("command", "experiment", "message"),
    [
        ("", "# nothing yet", "e.yaml: the file is empty"),
        pytest.param("", BOMB, "e.yaml: shapes[", id="interpolations"),
        pytest.param("", "tag: " + "${oc.decode:" * 50 + "}" * 50, "nested more than 20 deep", id="resolvers"),
        ("-m m=shuffle(range(1,1000000000000))", "m: 1", "limit of 1000 jobs"),
        ("-m m=sort(range(1,1000000000000))", "m: 1", "limit of 1000 jobs"),
        ("-m m=range(1,nan)", "m: 1", "bounds should be numbers"),
        ("m=[range(1,9)]", "m: 1", "cannot stand inside a list"),
        pytest.param("+model" + ".a" * 3000 + "=1", "m: 1", "too long", id="key"),
        ("-m m=range(1,9,0)", "m: 1", "m=range(1,9,0)"),
        pytest.param("m=" + "[" * 3000 + "]" * 3000, "m: 1", "nested more than 20 deep", id="brackets"),
        ("", "hydra: {mode: multirun, sweeper: {params: {tp: '1,3'}}}", "tp=3 does not divide"),
        ("-m m=interval(1,9)", "m: 1", "needs hydra/sweeper=optuna"),
        ("+hydra.callbacks.a._target_=no.Such", "m: 1", "No module named 'no'"),
        ("hydra.run.dir=${nothing}", "m: 1", "'nothing' not found"),
        ("--resolve", "m: 1", "go with --cfg"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(gemmexp, command, experiment, message):
    assert message in gemmexp(f"-cd my +experiment=e {command}", {"my/experiment/e.yaml": experiment}, status=2)
