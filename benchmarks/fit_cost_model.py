"""Fits the constants of the Hopper cost model to rows that `gemmexp tune` measured. Needs no GPU.

python benchmarks/fit_cost_model.py                           # what a fit to the rows kept here would gain
python benchmarks/fit_cost_model.py outputs/results --write   # fit to your own, and use the constants

A config's regret is its time over that of its case's fastest. One weight shape in four is held out of a first fit, so
that the regret there shows how the constants do on shapes that they have not seen. The second fit takes all.
"""

import argparse
import json
import re
import zlib
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pyarrow.dataset as ds
import torch
from scipy.optimize import minimize
from scipy.special import softmax

from gemmexp_kernels import folding
from gemmexp_kernels.backends import hopper
from gemmexp_kernels.backends.hopper.cost_model import (
    COSTS,
    COSTS_FILE,
    Costs,
    Gpu,
    Work,
    cost,
    mainloop_of,
    predicted_us,
    work_of,
)
from gemmexp_kernels.formats import NAMED, RECIPES
from gemmexp_kernels.matmul import layer
from gemmexp_kernels.spec import FOLDED, GemmSpec, Problem

_ROWS = Path(__file__).with_name("tuned_rows.parquet")
_GPUS = {"NVIDIA H100 80GB HBM3": (132, 3352.0), "NVIDIA H200": (132, 4814.0)}
"""SMs, and the memory's peak in GB/s."""
_SOFTNESS = 0.02
"""Predictions this close share the choice, which gives the regret a slope."""
_PRIOR = 0.02
"""The cost of moving one constant by a factor of e, in summed regret."""
_UNTIMED_REGRET = 0.1
"""Taken for a config that a case's shortlist left out, so that the fit does not come to favour it."""


class TunedCase(NamedTuple):
    """One case, with all the configs that the cost model chooses from."""

    problem: Problem
    works: list[Work]
    regrets: np.ndarray
    """Logarithms, and NaN where a config was not timed."""

    @property
    def held_out(self) -> bool:
        return zlib.crc32(f"{self.problem.n}x{self.problem.k}".encode()) % 4 == 0


def read_cases(path: Path, gpus: dict[str, tuple[int, float]]) -> dict[str, list[TunedCase]]:
    """By mainloop. Only forward GEMMs count."""
    small_groups = replace(RECIPES["w4a16"], w=NAMED["int4/1x32/bf16"])
    forward = (
        layer.forward(recipe, 16, 256, 256, groups, torch.bfloat16, False)[0]
        for recipe in (*RECIPES.values(), small_groups)
        for groups in (None, 2)
    )
    specs = {spec.kind: spec for spec in (*forward, GemmSpec("dense", folding.FORMAT, folding.FORMAT, packed=FOLDED))}
    times: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    columns = ["device", "run_id", "case_id", "extra", "median_us"]
    for row in ds.dataset(path).to_table(columns, ds.field("status") == "ok").to_pylist():
        if (extra := json.loads(row["extra"] or "{}")).get("gemm_kind") in specs:
            case = row["device"], extra["gemm_kind"], extra["gemm_problem"], row["run_id"], row["case_id"]
            times[case][extra["config"]] = row["median_us"]
    cases = defaultdict(list)
    for (device, kind, name, *_), measured in times.items():
        if device not in gpus:
            raise SystemExit(f"describe the GPU with --gpu '{device}' SMS GB_PER_S")
        problem, gpu = Problem(*map(int, re.findall(r"\d+", name))), Gpu.with_peak(*gpus[device])
        configs = [config for config in hopper.candidates(specs[kind]) if cost(config, problem, gpu) < np.inf]
        # No constant tells a tile in turns from the same tile in pairs.
        configs = [config for config in configs if not config.kernel.tiling.in_turns]
        us = np.array([measured.get(config.id, np.nan) for config in configs])
        if np.isfinite(us).sum() > 1:
            works = [work_of(config.kernel, problem, gpu) for config in configs]
            cases[mainloop_of(configs[0].kernel)].append(TunedCase(problem, works, np.log(us / np.nanmin(us))))
    return cases


class Stacked(NamedTuple):
    """Arrays [cases, configs]. A case with fewer configs repeats its last, as one that is never chosen."""

    works: Work
    regrets: np.ndarray
    exists: np.ndarray

    @classmethod
    def of(cls, cases: list[TunedCase]) -> "Stacked":
        counts = np.array([len(case.works) for case in cases])[:, None]
        places = np.minimum(np.arange(counts.max()), counts - 1)
        works = np.array([np.array(case.works, float)[row] for case, row in zip(cases, places, strict=True)])
        regrets = np.array([case.regrets[row] for case, row in zip(cases, places, strict=True)])
        return cls(Work(*np.ascontiguousarray(works.transpose(2, 0, 1))), regrets, np.arange(counts.max()) < counts)

    def predicted(self, costs: Costs) -> np.ndarray:
        return np.where(self.exists, predicted_us(self.works, costs), np.inf)


def fit(cases: list[TunedCase], start: Costs) -> Costs:
    """Minimises the regret of the predicted best. A constant that is 0 does not apply, and stays so."""
    stacked, free = Stacked.of(cases), {name: value for name, value in asdict(start).items() if value}

    def moved(logs: np.ndarray) -> Costs:
        factors = zip(free.items(), np.exp(logs), strict=True)
        return replace(start, **{name: float(value * factor) for (name, value), factor in factors})

    def loss(logs: np.ndarray) -> float:
        chances = softmax(-np.log(stacked.predicted(moved(logs))) / _SOFTNESS, axis=1)
        return _PRIOR * logs @ logs + (chances * np.nan_to_num(stacked.regrets, nan=_UNTIMED_REGRET)).sum()

    return moved(minimize(loss, np.zeros(len(free)), bounds=[(-2, 2)] * len(free), options={"maxiter": 40}).x)


def regret(cases: list[TunedCase], costs: Costs) -> str:
    predicted = Stacked.of(cases).predicted(costs) if cases else []
    chosen = np.exp([case.regrets[us.argmin()] for case, us in zip(cases, predicted, strict=True)])
    if not len(timed := chosen[np.isfinite(chosen)]):
        return "no cases"
    return f"mean {geometric_mean(timed):.3f}, worst {timed.max():.2f}, {len(chosen) - len(timed)} choices not timed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="?", type=Path, default=_ROWS, help="a Parquet file, or a folder of them")
    parser.add_argument("--gpu", nargs=3, metavar=("NAME", "SMS", "GB_PER_S"), help="another GPU, and its peak")
    parser.add_argument("--write", action="store_true", help=f"store the constants in {COSTS_FILE.name}")
    options = parser.parse_args()
    gpus = _GPUS | ({options.gpu[0]: (int(options.gpu[1]), float(options.gpu[2]))} if options.gpu else {})
    fitted = dict(COSTS)
    for mainloop, cases in read_cases(options.rows, gpus).items():
        now, unseen = COSTS[mainloop], [case for case in cases if case.held_out]
        print(f"{mainloop}: {len(cases)} cases, {len(unseen)} held out")
        print(f"  held out, now:    {regret(unseen, now)}")
        print(f"  held out, fitted: {regret(unseen, fit([case for case in cases if not case.held_out], now))}")
        fitted[mainloop] = fit(cases, now)
        print(f"  all, now:         {regret(cases, now)}")
        print(f"  all, fitted:      {regret(cases, fitted[mainloop])}", flush=True)
    if options.write:
        rounded = {
            mainloop: {name: float(f"{value:.3g}") for name, value in asdict(costs).items()}
            for mainloop, costs in fitted.items()
        }
        COSTS_FILE.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
