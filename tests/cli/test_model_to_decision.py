"""The manual's way from a hub name and a text to a plan and its KL, on a real model."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from gemmexp.cli import main

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A matrix multiplication reads two tables of numbers and writes a third. When the numbers are stored in fewer "
    "bits, the tables take less memory and the work takes less time, but each result is a little less exact."
)


def test_the_manuals_commands_lead_to_a_plan_that_is_better_than_its_worst_recipe(tmp_path, monkeypatch, capsys):
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    block = re.search(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/advice.md").read_text(), re.DOTALL)[1]
    block = block.replace("/usr/share/common-licenses/GPL-3", "text.txt")
    measure, advise, evaluate = (shlex.split(line)[1:] for line in block.splitlines())
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    brief = ["m=16", "layers=[down]", "device=cpu", "timing.min_samples=1", "timing.max_samples=1"]
    assert main([each for each in measure if not each.startswith("m=")] + brief) == 0
    assert main(advise) == 0
    plan = yaml.safe_load(Path("plan.yaml").read_text())
    assert any(plan.values()) and all(pattern.endswith(".mlp.down_proj") for pattern in plan)
    Path("all.yaml").write_text("down_proj: s8s8")
    capsys.readouterr()
    assert main([*evaluate, "--plan", "all.yaml", "--format", "json", "--device", "cpu"]) == 0
    advised, everywhere = json.loads(capsys.readouterr().out)
    assert 0 < advised["kl"] < everywhere["kl"] < 0.1
    assert advised["perplexity"] == pytest.approx(advised["base_perplexity"], rel=0.1)
