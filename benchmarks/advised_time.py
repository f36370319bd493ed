"""The time that `gemmexp advise` gives a model's linear layers, against their profile inside the converted model.

    python benchmarks/advised_time.py CONFIG [--blocks 2] [--tokens 16 2048] [--recipes fp8_block] [--output-dir DIR]

CONFIG is a Hugging Face config.json. The model is cut to a few blocks and gets random weights. A module's profiled time
is that of the GPU kernels that it launches, or on a CPU its own. Of a router only the GEMM counts, as in the advice.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile, record_function
from transformers import AutoConfig, AutoModelForCausalLM

import gemmexp
from gemmexp.cli import main as command
from gemmexp_kernels import convert

STEPS = 5


def quietly(*arguments: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if command(arguments):
            raise SystemExit(f"gemmexp {' '.join(arguments)} failed:\n{out.getvalue()}")
    return out.getvalue()


def kinds_of_modules(output_dir: str) -> dict[str, str]:
    """From a pattern to the name under which its modules are summed."""
    rows = gemmexp.load(output_dir).select(["op", "layer", "groups", "extra"]).to_pylist()
    return {
        pattern: "experts" if row["groups"] else row["layer"]
        for row in rows
        for pattern in json.loads(row["extra"]).get("modules", ())
    }


def annotate(model: torch.nn.Module, kinds: dict[str, str]) -> None:
    for name, module in model.named_modules():
        if kind := next((kind for pattern, kind in kinds.items() if fnmatchcase(name, pattern)), None):
            module.forward = record_function(f"layer {kind}")(module.forward)


def profiled_us(model: torch.nn.Module, ids: torch.Tensor, trace: Path) -> Counter[str]:
    with profile() as recorded:
        model(ids, use_cache=False)
        if ids.is_cuda:
            torch.cuda.synchronize()
    recorded.export_chrome_trace(str(trace))
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if "cat" in event]
    on_gpu = (event for event in events if event["cat"] in ("kernel", "gpu_memset", "gpu_memcpy"))
    durations, busy_until = {}, 0.0
    for event in sorted(on_gpu, key=lambda event: event["ts"]):
        # A dependent launch starts early and waits, so only its time after the kernel before it counts.
        start, busy_until = max(busy_until, event["ts"]), max(busy_until, event["ts"] + event["dur"])
        durations[event["args"]["correlation"]] = busy_until - start
    launches = [event for event in events if event["cat"] in ("cuda_runtime", "cuda_driver")]
    spent = Counter[str]()
    for span in (event for event in events if event["cat"] == "user_annotation" and event["name"].startswith("layer ")):
        kind = span["name"].removeprefix("layer ")
        if kind == "router":
            span = next(each for each in events if each["name"] == "aten::linear" and _within(each, span))
        inside = {each["args"]["correlation"] for each in launches if _within(each, span)}
        time_us = sum(durations.get(each, 0) for each in inside) if ids.is_cuda else span["dur"]
        spent[kind] += time_us
    return spent


def _within(event: dict[str, Any], span: dict[str, Any]) -> bool:
    return 0 <= event["ts"] - span["ts"] <= span["dur"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 2048])
    parser.add_argument("--recipes", nargs="+", default=["fp8_block"])
    parser.add_argument("--output-dir", help="an empty folder, to keep the rows")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        config, rows = AutoConfig.from_pretrained(options.config), options.output_dir or f"{scratch}/outputs"
        config.num_hidden_layers = options.blocks
        config.save_pretrained(cut := f"{scratch}/{options.config.resolve().parent.name}-{options.blocks}-blocks")
        job = ["-m", "model=hf", f"model.path='{cut}'", f"recipe={','.join(options.recipes)}", "tag=advice"]
        job += [f"m={options.tokens}", "routing=random", "provider=[gemmexp]", f"output_dir='{rows}'"]
        quietly(*job, "variant=layer")
        kinds = kinds_of_modules(rows)
        if "experts" in kinds.values():
            quietly(*job, "op=moe", "variant=layer_fwd", "microbatches=null")
        (advice,) = json.loads(quietly("advise", rows, "--format=json"))
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        annotate(convert(model, advice["plan"], inference=True), kinds)
        print(f"{advice['device']}: {advice['recipes']}")
        print(f"{'tokens':>6} {'layer':12}{'advised us':>12}{'profiled us':>12}  ratio")
        for count in advice["token_counts"]:
            advised = Counter[str]()
            for layer in count["layers"]:
                name = layer["layer"] if layer["layer"] in kinds.values() else "experts"
                advised[name] += layer["count"] * layer["options"][advice["recipes"][layer["layer"]]]["time_us"]
            # One token of each sequence, as in decoding, so that attention does not make the tokens alike.
            ids = torch.randint(config.vocab_size, (count["tokens"], 1), device=device)
            with torch.inference_mode():
                model(ids, use_cache=False)
                steps = [profiled_us(model, ids, Path(scratch, "trace.json")) for _ in range(STEPS)]
            lines = {name: (advised[name], statistics.median(step[name] for step in steps)) for name in advised}
            blocks = [pair for name, pair in lines.items() if name != "lm_head"]
            sums = {"blocks": blocks, "all": list(lines.values())}
            lines |= {name: tuple(map(sum, zip(*pairs, strict=True))) for name, pairs in sums.items()}
            for name, (expected, found) in lines.items():
                print(f"{count['tokens']:6} {name:12}{expected:12.1f}{found:12.1f}{expected / found:7.2f}")


if __name__ == "__main__":
    main()
