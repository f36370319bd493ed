"""Made-up results whose right answers can be worked out by hand."""

import hashlib
import itertools
import json

import numpy as np
import pytest

from gemmexp.cli import main
from gemmexp.results.statistics import speedup, summarize
from gemmexp.results.store import publish

_DEFAULTS = {
    **{"schema_version": 1, "device": "NVIDIA H100", "compute_capability": "9.0", "torch_version": "2.11.0"},
    **{"timing": "cold", "timing_options": '{"cache":"cold"}', "data": "normal", "seed": 0, "bias": False},
    **{"op": "gemm", "variant": "layer", "model": "tiny", "layer": "qkv", "layer_count": 1, "tp": 1, "ep": 1},
    **{"m": 16, "n": 1024, "k": 512, "recipe": "fp8", "recipe_options": "{}", "out_dtype": "bf16"},
    **{"provider_options": "{}", "extra": "{}", "emulated": False},
}
_WORK = ("op", "variant", "m", "n", "k", "splits", "recipe", "data", "seed")


class Results:
    """An output folder that a test fills with runs, and the commands that read it."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys, self._clock = folder, capsys, itertools.count(1)
        self._random = np.random.default_rng(0)
        (folder / "results").mkdir(parents=True)

    def case(self, times, noise=0.0, error=0.04, rounds=20, **columns):
        """`times` gives each provider's microseconds, or else its status."""
        case = _DEFAULTS | columns
        case["case_id"] = "c" + hashlib.sha256(repr([case.get(name) for name in _WORK]).encode()).hexdigest()[:16]
        timed = {name: us for name, us in times.items() if not isinstance(us, str)}
        samples = {name: (us * self._random.lognormal(0, noise, rounds)).tolist() for name, us in timed.items()}
        rows = []
        for name, outcome in times.items():
            row = case | {"provider": name, "is_baseline": name == "baseline", "status": "ok"}
            if name not in timed:
                rows.append(row | {"status": outcome, "reason": f"{name} is {outcome}"})
                continue
            row |= summarize(samples[name]) | {"samples_us": samples[name], "format_rel_l2": error}
            row["tflops"] = row["m"] and 2 * row["m"] * row["n"] * row["k"] / row["median_us"] / 1e6
            row["gb_per_s"] = (row["n"] + 2 * (row["m"] or 0)) * row["k"] / row["median_us"] / 1e3
            if ratio := speedup(samples[name], samples.get("baseline", ())):
                row |= {"speedup": ratio.value, "speedup_low": ratio.low, "speedup_high": ratio.high}
            rows.append(row)
        return rows

    def run(self, run_id, *cases, **columns):
        rows = [row | {"run_id": run_id, "timestamp": next(self._clock)} | columns for case in cases for row in case]
        path = self.folder / "results" / f"{run_id}.parquet"
        publish(rows, path, self.folder / "draft")
        return path

    def command(self, *arguments):
        """The exit status, stdout and stderr."""
        status = main([*map(str, arguments), "--output-dir", str(self.folder)])
        return status, *self._capsys.readouterr()

    def report(self, *arguments):
        status, out, err = self.command("report", self.folder, *arguments)
        assert (status, err) == (0, "")
        return out

    def section(self, name, columns, *arguments):
        """These columns of a section, as a tuple for each line."""
        lines = json.loads(self.report("--format", "json", "--section", name, *arguments))[name]
        return [tuple(line[column] for column in columns.split()) for line in lines]


@pytest.fixture
def results(tmp_path, capsys):
    return Results(tmp_path / "outputs", capsys)
