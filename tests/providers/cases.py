"""The shipped providers, and cases to give them."""

from pathlib import Path

import torch
import yaml
from hydra.utils import instantiate

from gemmexp.measure.gate import Gate
from gemmexp.ops.registry import workload_for
from gemmexp.providers.base import Prepared
from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RecipeConfig

CONF, CPU = Path(__file__).parents[2] / "conf", torch.device("cpu")
PACKAGES = {
    "deepgemm": "deep_gemm",
    "flashinfer": "flashinfer",
    "humming": "humming",
    "vllm": "vllm",
    "sgl_kernel": "sgl_kernel",
    "sglang_triton": "sglang",
    "torchao": "torchao",
    "transformer_engine": "transformer_engine",
}


def provider(name):
    return instantiate(yaml.safe_load((CONF / "provider" / f"{name}.yaml").read_text())[name])


def recipe_config(name, fast, /, **edits):
    config = yaml.safe_load((CONF / "recipe" / f"{name}.yaml").read_text())
    if "fast_accumulation" in config:
        config["fast_accumulation"] = fast
    return RecipeConfig(**config | edits)


def make_case(recipe, m=5, n=256, k=384, fast=True, **others):
    return Case(op="gemm", variant="matmul", m=m, n=n, k=k, recipe=recipe_config(recipe, fast), **others)


def grouped_case(recipe, variant="fwd", splits=(70, 0, 131, 1), n=128, k=256, fast=True, edits=(), **others):
    config = recipe_config(recipe, fast, **dict(edits))
    return Case(op="grouped", variant=variant, m=sum(splits), n=n, k=k, splits=splits, recipe=config, **others)


def admitted(peer, case):
    """Puts every way through the accuracy gate."""
    assert peer.why_not(case) is None
    method = getattr(peer, f"{case.op}_{case.variant}")

    def prepare(inputs):
        return {name: Prepared(way) if callable(way) else way for name, way in method(case, inputs).items()}

    return Gate(workload_for(case)(case, "normal", CPU)).admit(prepare)
