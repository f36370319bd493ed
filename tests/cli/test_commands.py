"""The commands that measure nothing."""

import json
import os
import subprocess
import sys

import pytest
import yaml

import gemmexp
from gemmexp.cli import main
from gemmexp.cli.arguments import parse
from gemmexp.config.job import Settings
from gemmexp.results.schema import SCHEMA
from gemmexp.spec.errors import InputError


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recipie=bf16", "did you mean 'recipe'?"),
        ("recipe=fp7", "unknown recipe 'fp7'"),
        ("m=0", "not 0"),
        ("m=1 -m recipe=bf16,fp7", "unknown recipe 'fp7'"),
        ("-m tp=1,3", "tp=3 does not divide"),
        ("--config-dir nowhere", "nowhere is not a folder"),
        ("--fast", "unrecognized arguments: --fast"),
        ("plna", "did you mean 'plan'?"),
        ("plan m=0", "not 0"),
        ("plan --format xml", "invalid choice: 'xml'"),
        ("report", "there are no results in outputs"),
        ("report .", "there are no results in ."),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_plan_as_json_has_the_case_columns_at_full_size(tmp_path, capsys):
    assert main(["plan", "+experiment=deepseek_moe", "--format", "json", "recipe=bf16,fp8_block", "-m"]) == 0
    cases = json.loads(capsys.readouterr().out)
    columns = SCHEMA.names[SCHEMA.names.index("case_id") : SCHEMA.names.index("provider")]
    assert list(cases[0])[: len(columns)] == columns
    assert len({case["case_id"] for case in cases}) == 16
    assert {(case["m"], case["n"], case["k"], case["layer_count"]) for case in cases} == {(65536, 2048, 7168, 58)}
    assert not list(tmp_path.iterdir())


def test_run_in_python_refuses_the_flag_that_only_prints(tmp_path):
    with pytest.raises(ValueError, match="--cfg"):
        gemmexp.run("--cfg", "job")
    assert not list(tmp_path.iterdir())


def test_plan_lists_the_layers_that_keep_16_bits_apart_and_once(capsys, monkeypatch):
    monkeypatch.setattr("gemmexp.runner.screening.screen", lambda plans: [])
    assert main(["plan", "-m", "model=mixtral_8x7b", "recipe=fp8_block,s8s4", "m=16"]) == 0
    quantized, kept = capsys.readouterr().out.split("stay in 16 bits")
    assert (quantized.count("experts_down"), kept.count("lm_head"), kept.count("router")) == (2, 1, 1)
    assert "lm_head" not in quantized


def test_cfg_prints_the_composed_config(capsys):
    assert main(["+experiment=smoke", "--cfg", "job", "m=7"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["m"], config["op"], config["recipe"]["name"]) == (7, "gemm", "fp8_block")


def test_help_names_every_key(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert set(Settings.model_fields) <= set(capsys.readouterr().out.replace(",", " ").replace(":", " ").split())


@pytest.mark.parametrize("arguments", ["--help", "m=0", "plan --format json"])
def test_help_config_errors_and_json_plans_load_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gemmexp", *arguments.split()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True)
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"gemmexp.cli" in imported
    assert not imported & {b"torch", b"pyarrow", b"numpy"}


@pytest.mark.parametrize("count", ["-5", "+16", "1_6"])
@pytest.mark.parametrize("flag", [["advise", "--tokens"], ["evaluate", "model", "--text", "file", "--context"]])
def test_a_count_is_written_in_digits_alone(flag, count):
    with pytest.raises(InputError, match="whole number"):
        parse([*flag[:-1], f"{flag[-1]}={count}"])
