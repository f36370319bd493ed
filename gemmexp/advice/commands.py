"""The commands that measure what a study lacks, made from the commands that its rows record."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence

from gemmexp.advice.mixes import stored_parts
from gemmexp.advice.study import NOT_MEASURED, UNCHANGED, Layer, Study
from gemmexp.advice.whole_layers import whole_setting
from gemmexp.config.job import key_of
from gemmexp.config.overrides import literal
from gemmexp.models.stored_formats import NVFP4_1D
from gemmexp.planning.command import NARROWED
from gemmexp.planning.ops import OPS
from gemmexp.report.text import plain
from gemmexp.results.frames import is_checkpoints
from gemmexp.results.schema import Row
from gemmexp.spec.values import CHECKPOINT

Gap = tuple[Layer, int, str]
"""A layer, a token count and a recipe."""

_PROGRAM = ["python", "-m", "gemmexp"]


def gaps(study: Study) -> list[Gap]:
    """What was never tried, or was stored without its tokens' errors. A failure is an answer, and so no gap."""
    swept = [recipe for recipe, candidate in study.recipes.items() if candidate.swept]
    wanted = [(layer, recipe) for layer in study.layers for recipe in (UNCHANGED, *swept)]
    wanted += [(layer, recipe) for layer, recipe, _ in stored_parts(study) if recipe in study.weight_formats]
    return [
        (layer, tokens, recipe)
        for layer, recipe in dict.fromkeys(wanted)
        if recipe == UNCHANGED or not layer.keeps_16_bits
        for tokens in study.tokens
        if (option := layer.option(tokens, recipe)) is NOT_MEASURED
        or (option.time_us and option.format_token_p99 is None)
    ]


def measuring_commands(study: Study) -> list[str]:
    """There is none if nothing is missing, or if the rows have no commands."""
    swept = [recipe for recipe, candidate in study.recipes.items() if candidate.swept] or list(study.recipes)
    needs, commands = gaps(study), []
    setting = study.setting | {"op": next(name for name, op in OPS.items() if study.setting["variant"] in op.variants)}
    if "uniform" in study.remarks:
        routed = [layer for layer in study.layers if layer.experts]
        needs += [(layer, tokens, recipe) for layer in routed for tokens in study.tokens for recipe in swept]
    if "uniform" in study.remarks or (study.absent and not setting["routing"] and not is_checkpoints(setting["data"])):
        setting["routing"] = "random"
    recipes = dict.fromkeys([*(swept if study.absent else ()), *(each for _, _, each in needs if each != UNCHANGED)])
    if needs or study.absent:
        tokens = study.tokens if study.absent else sorted({count for _, count, _ in needs})
        scope = [*_layers(study, [layer for layer, _, _ in needs]), *_work(study, setting, tokens)]
        # Any recipe's job times the baseline.
        commands += _sweeps(study, recipes or swept[:1] or ["bf16"], scope)
    if "gemms_only" in study.remarks:
        scope = list(_work(study, whole_setting(setting), study.tokens))
        commands += _sweeps(study, dict.fromkeys([*study.recipes, *recipes]), scope, ("data", "text", "text_tokens"))
    return commands


def _sweeps(study: Study, recipes: Iterable[str], scope: Sequence[str], dropped: Sequence[str] = ()) -> list[str]:
    """Recipes share a command, unless their own jobs had different settings."""
    templates = {key: _arguments(each.command) for key, each in study.recipes.items() if each.command}
    if not (usual := next(reversed(templates.values()), None) or next(map(_arguments, study.provider_commands), None)):
        return []
    sweeps: dict[tuple[str, ...], dict[str, None]] = {}
    for recipe in recipes:
        own = templates.get(recipe) or [each for each in usual if _key(each) != "recipe"]
        name = study.recipes[recipe].name if recipe in study.recipes else recipe
        file = _value(own, "recipe") or name
        if file.lower() == CHECKPOINT or recipe not in templates:
            file = CHECKPOINT if name == NVFP4_1D else name
        rest = (
            each for each in own if _key(each) not in (*NARROWED, "baseline", *dropped) and key_of(each) != "recipe"
        )
        sweeps.setdefault(tuple(rest), {})[file] = None
    providers = _providers(study.provider_commands)
    return [
        _joined([*["-m"] * (len(files) > 1), *rest, f"recipe={','.join(files)}", *scope, *providers])
        for rest, files in sweeps.items()
    ]


def evaluating_command(study: Study, plan: str) -> str | None:
    """Only a Hugging Face model has one."""
    arguments = next(map(_arguments, filter(None, (each.command for each in study.recipes.values()))), [])
    model, text = ((_value(arguments, key) or "").strip("'\"") for key in ("model.path", "text"))
    if (_value(arguments, "model") or "").lower() != "hf" or not model:
        return None
    folder = model.rpartition("/")[0] or "." if model.endswith(".json") else model
    return _joined(["evaluate", folder, "--text", text or "FILE", "--plan", plan])


def _layers(study: Study, layers: Collection[Layer]) -> Iterator[str]:
    kinds = {layer.kind for layer in layers}
    if study.setting["model"] is None:
        # The sizes are a rank's already, and tp does not divide a shape.
        shapes = (f"{layer.name.removesuffix(f' {layer.n}x{layer.k}')}:{layer.n}:{layer.k}" for layer in layers)
        yield f"shapes=[{','.join(map(literal, dict.fromkeys(shapes)))}]"
    elif "unnamed" not in study.remarks and kinds < {layer.kind for layer in study.layers}:
        yield f"layers=[{','.join(map(literal, sorted({*kinds, *study.absent})))}]"


def _work(study: Study, setting: Row, tokens: Sequence[int]) -> Iterator[str]:
    yield from (f"{key}={setting[key]}" for key in ("op", "variant", "tp"))
    if setting["microbatches"] or setting["variant"] == "layer_fwd":
        yield f"microbatches={setting['microbatches'] or 'null'}"
    routing = setting["routing"]
    if routing and routing.startswith("["):  # The rows of each expert were given, and those fix m and groups.
        yield from (f"splits={_value(_arguments(command), 'splits')}" for command in study.provider_commands[:1])
        return
    yield f"m=[{','.join(map(str, tokens))}]"
    if setting["groups"] or (setting["ep"] or 1) > 1:
        yield f"groups={setting['groups']}" if setting["groups"] else f"ep={setting['ep']}"
    if routing:
        yield f"routing={literal(routing)}"


def _providers(commands: Sequence[str]) -> list[str]:
    """Each command names one provider's file and its options. Those added with ++ were swept, and are left to it."""
    arguments = [each for command in commands for each in _arguments(command) if _key(each) == "provider"]
    files = dict.fromkeys(each.removeprefix("provider=")[1:-1] for each in arguments if key_of(each) == "provider")
    options = (each for each in arguments if key_of(each) != "provider" and not each.startswith(("++", "~")))
    return [f"provider=[{','.join(filter(None, files))}]", *dict.fromkeys(options)] if files else []


def _joined(arguments: Sequence[str]) -> str:
    """A stored command may hold anything, and this one is printed."""
    return shlex.join(["gemmexp", *(each if each.isprintable() else plain(each) for each in arguments)])


def _arguments(command: str) -> list[str]:
    try:
        return shlex.split(command)[len(_PROGRAM) :]
    except ValueError:
        return []


def _key(argument: str) -> str:
    return key_of(argument).split(".")[0]


def _value(arguments: Sequence[str], key: str) -> str | None:
    return next((each.partition("=")[2] for each in reversed(arguments) if "=" in each and key_of(each) == key), None)
