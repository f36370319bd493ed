"""The manual's way from a hub name and a text to a plan and its KL divergence, on a real model."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gemmexp.cli import main
from gemmexp.models.checkpoint import on_hub
from gemmexp.spec.errors import InputError
from gemmexp_kernels import Linear
from tests.manual.pages import examples

TEXT = """A river begins as rain on high ground. It gathers in gullies, cuts a valley, and carries the stones that it
has loosened down to the plain, where it slows and lets them fall. Towns grow where it can be crossed."""


def test_the_manuals_commands_lead_to_a_plan_that_keeps_the_predictions(captured_here, tmp_path, monkeypatch, capsys):
    first, *later = examples("docs/guides/choose_formats.md")
    measure, advise, evaluate = ([re.sub(r"/usr/\S+", "text.txt", word) for word in each] for each in first.commands)
    try:
        on_hub(evaluate[1]).shards()
    except InputError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    less = ["recipe=s8s8", "m=16", "layers=[o,down]", "device=cpu", "timing.min_samples=2", "timing.max_samples=2"]
    assert main([*(each for each in measure if not each.startswith(("recipe=", "m="))), *less]) == 0
    assert main(advise) == 0
    plan = yaml.safe_load(Path("plan.yaml").read_text())
    # A few channels of this block's activations are far larger than the rest, which a scale for each row cannot take.
    assert "model.layers.28.mlp.down_proj" not in plan
    assert set(plan.values()) == {"s8s8"}
    capsys.readouterr()
    assert main([*evaluate, "--format", "json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert 0 < result["kl"] < 0.1
    assert result["top1"] > 0.8
    (converting,) = (each.code for each in later if each.language == "python")
    exec(converting, names := {})
    converted = {name for name, module in names["model"].named_modules() if isinstance(module, Linear)}
    assert converted == set(plan)
    (saving,) = (each.code for each in examples("docs/converting.md") if each.language == "python")
    exec(saving, names := {})
    assert sum(isinstance(module, Linear) for module in names["model"].modules()) == 30 * 7
