"""The advice for a study, as chapters and as data."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from gemmexp.advice.commands import gaps, measuring_commands
from gemmexp.advice.mixes import Goal, Mix, Total, best_mix, rivals, total
from gemmexp.advice.plans import plan_of
from gemmexp.advice.study import NOT_MEASURED, UNCHANGED, Layer, Option, Study
from gemmexp.report.document import Chapter, Grid, grid_of
from gemmexp.report.text import amount, counted, figure, listed, plain, ratio
from gemmexp.results.schema import Row
from gemmexp.spec.canonical import finite
from gemmexp.spec.values import SYNTHETIC_DATA

_MOST_NAMED = 8
_LAYERS = (
    "Each recipe's fastest provider, its time for one call with the activations' quantization, and the format error "
    "of single tokens as median / 99th percentile. Where each block was measured, the errors are the worst block's."
)
_REMARKS = {
    "bare": "These rows time bare GEMMs. Advice must count quantizing the activations, so it needs variant={variant}.",
    "unlisted": "These shapes are no model's layers, so each counts once.",
    "uniform": "routing=uniform gives rows to as many experts as it can. A router reaches fewer when tokens are few, "
    "so these times of the experts may be too long; routing=random or data=checkpoint is closer.",
    "shrunk": "The times are of sizes that were shrunk for a CPU. The memory is of the full sizes.",
    "emulated": "Some times are of emulated formats, and say nothing of hardware that has them; "
    "advise --minimize memory chooses by size and error instead.",
    "synthetic": "The errors are on synthetic data, without a real model's outliers. Use data=checkpoint text=FILE.",
    "data_fit": "One pair of tensors was tiled or cropped over the layers, so the errors are not the model's own.",
    "whole": "The experts' times are those of whole MoE layers, from op=moe on synthetic data, shared out between the "
    "two projections by their sizes.",
    "experts": "A MoE layer counts as its router and its grouped GEMMs. Sorting the tokens, the activation function "
    "and combining the experts' outputs are left out.",
    "rows": "Under op=grouped a token count is the rows of each layer, which a routed layer's experts share.",
    "unknown": "No recipe covers the checkpoint's {unknown}, so its time and size are not known.",
    "training": "Training keeps the 16-bit weights as well as these.",
    "peers": "The mix counts on {peers}. A converted model runs gemmexp's kernels: --providers gemmexp gives its time.",
}


@dataclass(frozen=True)
class Advice:
    study: Study
    goal: Goal

    @cached_property
    def mixes(self) -> dict[int, Mix]:
        return {tokens: best_mix(self.study, [tokens], self.goal) for tokens in self.study.tokens}

    @cached_property
    def planned(self) -> Mix:
        """Weights are stored once, so a plan is one mix for all token counts."""
        return best_mix(self.study, self.study.tokens, self.goal)

    def totals(self, tokens: int) -> dict[str, Total]:
        mixes = {"advised": self.mixes[tokens]} | ({"plan": self.planned} if self.planned != self.mixes[tokens] else {})
        return {name: total(self.study, mix, tokens) for name, mix in mixes.items()} | rivals(self.study, tokens)

    @property
    def headline(self) -> str:
        best = "fastest" if self.goal.minimize == "time" else "smallest"
        return f"The {best} mix with no layer's format_token_p99 above {self.goal.max_error:g}"

    def chapters(self, label: str = "") -> list[Chapter]:
        study = self.study
        grids = [_layers_grid(study, tokens, mix) for tokens, mix in self.mixes.items() if "bare" not in study.remarks]
        found = [Chapter(f"{label}Each layer by recipe", [study.caption, *[_LAYERS] * bool(grids)], grids)]
        found.append(Chapter(label + self.headline, self.notes(), [self._totals_grid(), self._plan_grid()]))
        commands = measuring_commands(study)
        if (missing := self.missing()) or commands:
            todo = (
                "Measure as follows, then advise on all the runs:" if commands else "gemmexp advise prints the command."
            )
            found.append(Chapter(f"{label}Still to measure", [*missing, todo], [], commands))
        return found

    def notes(self) -> list[str]:
        study, setting = self.study, self.study.setting
        options = [each for layer in study.layers for found in layer.options.values() for each in found.values()]
        chosen = (layer.option(tokens, recipe) for layer, recipe in self.planned.items() for tokens in study.tokens)
        peers = sorted({each.provider for each in chosen if each.provider} - {"baseline"})
        peers = [name for name in peers if name.split()[0] != "gemmexp"]
        unknown = sorted({name for layer in study.layers for name in layer.stored} - study.weight_formats.keys())
        routed = "whole" not in study.remarks and any(layer.experts for layer in study.layers)
        applies = dict.fromkeys(study.remarks, True) | {
            "emulated": self.goal.minimize == "time" and any(each.emulated for each in options),
            "synthetic": setting["data"] in SYNTHETIC_DATA,
            "experts": routed,
            "rows": routed and setting["variant"] != "layer",
            "training": bool(setting["microbatches"]),
            "unknown": bool(unknown),
            "peers": bool(peers),
        }
        kept = ", ".join(dict.fromkeys(layer.kind for layer in study.layers if layer.keeps_16_bits))
        scope = "The time is of one rank's linear layers for one step"
        scope += f", with {kept} in 16 bits" if kept else ""
        fields = {"variant": setting["variant"], "peers": ", ".join(peers), "unknown": ", ".join(unknown)}
        remarks = (text.format(**fields) for name, text in _REMARKS.items() if applies.get(name))
        return list(map(plain, [f"{scope}. Attention, norms, embeddings and communication are left out.", *remarks]))

    def missing(self) -> list[str]:
        study, by_recipe = self.study, dict[str, tuple[dict[str, None], set[int]]]()
        for layer, tokens, recipe in gaps(study):
            kinds, counts = by_recipe.setdefault(recipe, ({}, set()))
            kinds[layer.kind] = None
            counts.add(tokens)
        alike: dict[str, list[str]] = {}
        for recipe, (kinds, counts) in by_recipe.items():
            layers, sizes = listed(list(kinds), _MOST_NAMED), listed(list(map(str, sorted(counts))), _MOST_NAMED)
            alike.setdefault(f"{layers} (tokens: {sizes})", []).append(recipe)
        said = [f"No time or no error in {', '.join(recipes)}: {where}." for where, recipes in alike.items()]
        if "gemms_only" in study.remarks:
            said.append("The whole MoE layer lacks a time from op=moe, in some recipe or at some token count.")
        if study.absent:
            said.insert(0, f"No rows, so left in 16 bits and out of the totals: {', '.join(study.absent)}.")
        return list(map(plain, said))

    def data(self) -> Row:
        study = self.study
        return study.setting | {
            **asdict(self.goal),
            "token_counts": [self._data_at(tokens) for tokens in study.tokens],
            "recipes": {layer.name: recipe for layer, recipe in self.planned.items()},
            "plan": plan_of(study, self.planned),
            "notes": self.notes(),
            "missing": self.missing(),
            "commands": measuring_commands(study),
        }

    def _data_at(self, tokens: int) -> Row:
        totals = self.totals(tokens)
        layers = [
            {"layer": layer.name, "count": layer.count, "advised": recipe}
            | {"options": {name: asdict(each) for name, each in layer.options.get(tokens, {}).items()}}
            for layer, recipe in self.mixes[tokens].items()
        ]
        summed = {
            name: asdict(each) | {"untimed": sorted(each.untimed), "speedup": each.speedup_over(totals[UNCHANGED])}
            for name, each in totals.items()
        }
        return finite({"tokens": tokens, "layers": layers, "totals": summed})

    def _totals_grid(self) -> Grid:
        lines = []
        for tokens in self.study.tokens:
            totals = self.totals(tokens)
            for name, each in totals.items():
                time = "" if not each.time_us else "over " * bool(each.untimed) + amount(each.time_us)
                speedups = (
                    each.speedup_over(totals[key]) if key in totals else None for key in (UNCHANGED, "checkpoint")
                )
                size = "" if each.weight_bytes is None else figure(each.weight_bytes / 1e6)
                count = str(tokens) if name == "advised" else ""
                lines.append([count, name, time, *map(ratio, speedups), size, _error(each.worst_p99)])
        headings = ["tokens", "mix", "time (us)", "vs 16 bits", "vs checkpoint", "weights (MB)", "worst p99"]
        return grid_of("", headings, [each != "mix" for each in headings], lines)

    def _plan_grid(self) -> Grid:
        lines = [[kind, _shares(layers, self.planned)] for kind, layers in _kinds(self.study).items()]
        many = len(self.study.tokens) > 1
        return grid_of("The plan" + ", one for all these token counts" * many, ["layer", "recipe"], [False] * 2, lines)


def _kinds(study: Study) -> dict[str, list[Layer]]:
    """The blocks' layers of one kind and shape share a line."""
    kinds: dict[tuple[str, int, int], list[Layer]] = {}
    for layer in study.layers:
        kinds.setdefault((layer.kind, layer.n, layer.k), []).append(layer)
    shapes = Counter(kind for kind, _, _ in kinds)
    return {kind if shapes[kind] == 1 else f"{kind} {n}x{k}": layers for (kind, n, k), layers in kinds.items()}


def _layers_grid(study: Study, tokens: int, mix: Mix) -> Grid:
    recipes, lines = [UNCHANGED, *study.recipes], []
    for kind, layers in _kinds(study).items():
        cells = [_cells(layers, tokens, recipe) for recipe in recipes]
        first = [kind, str(sum(layer.count for layer in layers)), _shares(layers, mix)]
        for index, what in enumerate(("provider", "time (us)", "error")):
            name, count, advised = ("", "", "") if index else first
            lines.append([name, count, what, *(cell[index] for cell in cells), advised])
    numeric = [False, True, False, *[True] * len(recipes), False]
    return grid_of(counted(tokens, "token"), ["layer", "count", "", *recipes, "advised"], numeric, lines)


def _cells(layers: Sequence[Layer], tokens: int, recipe: str) -> tuple[str, str, str]:
    options: list[Option] = [layer.option(tokens, recipe) for layer in layers]
    if not (timed := [each for each in options if each.time_us]):
        return "" if layers[0].keeps_16_bits and options[0] is NOT_MEASURED else options[0].status, "", ""
    medians, tails = ([getattr(each, f"format_token_{name}") for each in timed] for name in ("median", "p99"))
    errors = "unknown" if None in medians + tails else f"{_error(max(medians))} / {_error(max(tails))}"
    providers = ", ".join(dict.fromkeys(str(each.provider) for each in timed))
    return (
        providers,
        amount(statistics.fmean(filter(None, (each.time_us for each in timed)))),
        errors if any(tails) or None in tails else "0",
    )


def _shares(layers: Sequence[Layer], mix: Mix) -> str:
    counts = Counter[str]()
    for layer in layers:
        counts[mix[layer]] += layer.count
    return ", ".join(recipe if len(counts) == 1 else f"{recipe} x{count}" for recipe, count in counts.most_common())


def _error(value: float | None) -> str:
    return "" if value is None else figure(value, 2) if value >= 1e-4 else f"{value:.0e}" if value else "0"
