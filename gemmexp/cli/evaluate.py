"""`gemmexp evaluate`: what a recipe or a plan does to a model's predictions on a text."""

import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from rich.markup import escape
from rich.progress import track

from gemmexp.config.library import Library
from gemmexp.config.yaml_file import read_yaml
from gemmexp.measure.divergence import Divergence, calibrate, divergence, predictions
from gemmexp.measure.machine import open_device
from gemmexp.models.language_model import LanguageModel
from gemmexp.report.document import Chapter, Grid
from gemmexp.report.terminal import print_chapters
from gemmexp.report.text import counted, figure, make_console, plain
from gemmexp.spec.canonical import finite
from gemmexp.spec.errors import InputError, explain
from gemmexp.spec.messages import DeviceError
from gemmexp.spec.recipe import RecipeConfig
from gemmexp.spec.text_file import read_text
from gemmexp_kernels import Recipe, convert

_Conversion = Recipe | dict[str, Recipe | None]

_LEGEND = (
    "KL is the mean divergence from the 16-bit model's predictions, in nats per token. Top-1 is how often both "
    "choose the same next token. Weights are rounded to nearest, so GPTQ or AWQ checkpoints will do better."
)


def execute(options: Namespace) -> int:
    library = Library((options.config_dir,) if options.config_dir else ())
    names = [name.strip() for listed in options.recipe for name in listed.split(",")]
    conversions: dict[str, _Conversion] = dict(_named(name, library) for name in names)
    conversions |= {str(path): _plan(path, library) for path in options.plan}
    if not conversions:
        raise InputError("say what to evaluate, with --recipe NAME or --plan FILE")
    text = read_text(options.text, "text file", most_mb=256)
    try:
        device = open_device(options.device)
    except DeviceError as error:
        raise InputError(f"--device {options.device}: {error}".replace("device=cpu", "--device cpu")) from None
    source = LanguageModel(options.model)
    if not (windows := source.windows(text, options.max_tokens, options.context)):
        raise InputError(f"{options.text} has no token to predict: it needs at least two")
    try:
        found = _evaluate(source, device, windows, conversions)
    except torch.OutOfMemoryError:
        raise InputError(f"{options.model} does not fit on {device}; try --device cpu") from None
    if options.format == "json":
        print(json.dumps([{"recipe": name} | finite(vars(each)) for name, each in found.items()], indent=2))
    else:
        print_chapters([_chapter(options.model, found)], make_console())
    return 0


def _evaluate(
    source: LanguageModel, device: torch.device, windows: Sequence[torch.Tensor], conversions: dict[str, _Conversion]
) -> dict[str, Divergence]:
    """One model is in memory at a time. Each recipe starts again from the stored weights."""
    base, found = list(predictions(source.load(device), _tracked(windows, "16 bits"))), {}
    for name, conversion in conversions.items():
        model = _converted(source.load(device), name, conversion)
        calibrate(model, windows[0])
        found[name] = divergence(windows, base, predictions(model, _tracked(windows, name)))
        del model
    return found


def _converted(model: Any, name: str, conversion: _Conversion) -> Any:
    with warnings.catch_warnings(record=True) as cautions:
        warnings.simplefilter("always", UserWarning)
        try:
            convert(model, conversion, inference=True)
        except ValueError as error:
            raise InputError(plain(f"{name}: {error}")) from None
    for caution in cautions:
        print(plain(f"warning: {name}: {caution.message}"), file=sys.stderr)
    return model


def _named(name: str, library: Library) -> tuple[str, Recipe]:
    path = library.find("recipe", name)
    return path.stem, _recipe(read_yaml(path).content, str(path))


def _recipe(fields: dict[str, Any], where: str) -> Recipe:
    try:
        return RecipeConfig.model_validate(fields | {"name": where}).formats
    except ValidationError as error:
        raise InputError(f"{where}: {explain(error, RecipeConfig)[1]}") from None


def _plan(path: Path, library: Library) -> dict[str, Recipe | None]:
    def recipe(pattern: str, value: Any) -> Recipe | None:
        if isinstance(value, dict):
            return _recipe(value, pattern)
        if value is not None and not isinstance(value, str):
            raise InputError(f"{pattern} needs a recipe's name, its fields, or null")
        return None if value is None else _named(value, library)[1]

    content = read_yaml(path).content
    try:
        return {pattern: recipe(pattern, value) for pattern, value in content.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _tracked(windows: Sequence[torch.Tensor], name: str) -> Iterable[torch.Tensor]:
    console = make_console(stderr=True)
    return track(windows, escape(plain(name)), console=console, transient=True, disable=not console.is_terminal)


def _chapter(model: str, found: dict[str, Divergence]) -> Chapter:
    first = next(iter(found.values()))
    lines = [["16 bits", "", "", figure(first.base_perplexity, 4)]]
    for name, each in found.items():
        lines.append([plain(name), figure(each.kl), f"{each.top1:.1%}", figure(each.perplexity, 4)])
    grid = Grid("", ["recipe", "KL", "top-1", "perplexity"], [False, True, True, True], lines)
    return Chapter(f"{plain(model)}, predicting {counted(first.tokens, 'token')}", [_LEGEND], [grid])
