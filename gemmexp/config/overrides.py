"""Overrides as people type them, rewritten into the exact ones that Hydra needs."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from gemmexp.config.job import Settings, key_of
from gemmexp.config.library import GROUPS, Library
from gemmexp.config.source import is_swept, provider_named, select
from gemmexp.config.yaml_file import check_nesting
from gemmexp.spec.errors import InputError, choose, fold

MOST_JOBS = 1000

_KEYS = ("experiment", *Settings.model_fields)
_PARSER = OverridesParser.create()
_PATHS = ("output_dir", "model.path", "data")
_PLUGINS = {"submitit": "'.[slurm]' in the clone", "joblib": "hydra-joblib-launcher", "optuna": "hydra-optuna-sweeper"}


@dataclass(frozen=True)
class Exact:
    """`line` is for Hydra. `values` are its jobs' lines, cut off past `MOST_JOBS`; an interval has its start."""

    line: str
    values: tuple[str, ...]
    swept: bool = False
    interval: bool = False


def quote(text: str) -> str:
    """`text` as an override's value, quoted where Hydra's grammar would refuse it or read something else."""
    if re.fullmatch(r"[A-Za-z_][\w:.-]*", text, re.ASCII) and fold(text) not in ("null", "true", "false", "inf", "nan"):
        return text
    return QuotedString(text=text, quote=Quote.double).with_quotes()


def literal(text: str) -> str:
    """`text` as an override's value that is not interpolated. Backslashes are escapes only before `${`."""
    if text == "???":  # OmegaConf's missing value has no escape, but names are matched without their spaces.
        return '"??? "'
    return quote(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def spelled(value: Any) -> str:
    """A JSON value as an override's value."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    return literal(value) if isinstance(value, str) else json.dumps(value)


def exact(text: str, library: Library) -> Exact:
    """Works inside `composing`."""
    line = _with_exact_key(text, library)
    element, _, value = line.partition("=")
    if value.count(",") > 100 and re.fullmatch(r"\[( *(0|[1-9][0-9]{0,17}) *[],])+", value):
        line = f"{element}=${{oc.create:'{value}'}}"  # Hydra's parser takes 2 s for every thousand numbers.
    override, key = parse_override(line), key_of(line)
    line = str(override.input_line)
    if not override.is_sweep_override():
        if "Sweep(tags=" in repr(override.value()):
            raise InputError(f"{text}: a sweep cannot stand inside a list; write it alone, as in -m 'm=range(1,9)'")
        if element in (*GROUPS, "hydra/launcher", "hydra/sweeper"):
            line = _selection(library, element, override.value())
        return Exact(line, (line,))
    if override.is_hydra_override():
        raise InputError(f"{key} takes one value; to keep a comma in it, write \"{key}='{value}'\"")
    sweep: Any = override.value()
    if override.is_interval_sweep():
        return Exact(line, (f"{element}={sweep.start}",), swept=True, interval=True)
    override.config_loader, shuffled = GlobalHydra.instance().config_loader(), getattr(sweep, "shuffle", False)
    if shuffled and override.is_range_sweep() and not abs(sweep.stop - sweep.start) <= abs(sweep.step) * MOST_JOBS:
        raise InputError(f"{text} has more than the limit of {MOST_JOBS} jobs")
    try:
        values = [f"{element}={each}" for each in itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)]
    except (HydraException, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{text}: {'its bounds should be numbers' if isinstance(error, ArithmeticError) else error}"
        ) from None
    if not values:
        raise InputError(f"{text} gives no values to sweep")
    if element in GROUPS:
        values = [_selection(library, element, parse_override(each).value()) for each in values]
    if element in GROUPS or shuffled:  # Hydra must get the jobs in the order in which they are checked.
        line = f"{values[0].partition('=')[0]}={','.join(each.partition('=')[2] for each in values)}"
    return Exact(line, tuple(values), swept=True)


def _with_exact_key(text: str, library: Library) -> str:
    written, equals, value = text.strip().partition("=")
    deleting = written.startswith("~")
    if not (equals or deleting) or not key_of(written):
        raise InputError(f"{text!r} is not a key=value setting; quote a list that has spaces in it: 'm=[1, 2]'")
    if len(written) > 200:
        raise InputError(f"the key {written[:40]}... is too long")
    head, dot, rest = key_of(written).strip().partition(".")
    if fold(head) in ("n", "k"):
        raise InputError(f"unknown key {key_of(written)!r}; give weights as shapes=[NAME:N:K]")
    if fold(head).partition("/")[0] == "hydra":
        parts = key_of(written).split(".")
        prefix, key = written[: -len(key_of(written))], ".".join([*map(fold, parts[:3]), *parts[3:]])
        # A launcher's option may be typed with a `+`, and a key inside one without.
        forced = key.startswith("hydra.launcher.") and not deleting and (prefix or parts[3:])
        value = value.upper() if key == "hydra.mode" and value.isalpha() else value
        prefix = "++" if forced else "" if key == "hydra/launcher" and not deleting else prefix
        return f"{prefix}{key}{equals}{value}"
    if fold(head) not in _KEYS and library.files(head.partition("@")[0]):
        return text.strip()  # a user's own group
    head = choose("key", head, _KEYS)
    if dot and head not in GROUPS[1:]:
        raise InputError(f"unknown key {key_of(written)!r}; {head} has no keys inside it")
    swept = False
    if dot and head == "provider":
        name, inner, option = rest.partition(".")
        rest = f"{provider_named(library, name)}{inner}{option}"
        swept = is_swept(library, name, option)
    key = f"{head}{dot}{fold(rest) if head in ('recipe', 'timing') or (head == 'model' and '.' not in rest) else rest}"
    if deleting and key in GROUPS:
        raise InputError(f"{text}: a {key} can be replaced but not removed")
    if deleting:
        return f"~{key}{equals}{value}"
    if not value.strip():
        raise InputError(f"{key} needs a value after '='")
    if key in _PATHS and value[0] not in "'\"" and "," not in value:
        value = quote(value)
    if key == "tag" and value != "null" and not re.search(r"^['\"]|\$\{", value):
        value = ",".join(map(quote, value.split(",")))  # 1.10 is not 1.1
    # Validation knows the fields that a file may leave out, but not a provider's options: there, `+` keeps its meaning.
    adding = dot and (head != "provider" or written.startswith("+") or re.search(r"\._sweep_|\.python$", key))
    return f"{'++' if adding or swept else ''}{key}={value}"


def parse_override(line: str) -> Override:
    """Parse `line`, quoting its values if they hold what Hydra's grammar takes only in quotes, such as é, ( or =."""
    key, _, value = line.partition("=")
    check_nesting(value, key_of(line))
    attempts = [line]
    listed = re.fullmatch(r"\[(.*)\]", value)
    inner = listed[1] if listed else value
    if not re.search(r"[\[\]{}\"]|^'", inner):
        items = ",".join(
            item if re.fullmatch(r"\d+", item) else quote(item) for item in map(str.strip, inner.split(","))
        )
        attempts.append(f"{key}=[{items}]" if listed else f"{key}={items}")
    for attempt in attempts:
        try:
            return _PARSER.parse_overrides([attempt])[0]
        except (HydraException, RecursionError):
            continue
    raise InputError(
        f"cannot read {line.lstrip('+')[:200]!r}; check its brackets and quotes, and quote a list that has spaces"
    )


def _selection(library: Library, element: str, choice: Any) -> str:
    if element in GROUPS:
        choice = select(library, element, choice)
    else:
        names = GlobalHydra.instance().config_loader().get_group_options(element)
        for plugin, package in _PLUGINS.items():
            if plugin in fold(str(choice)).replace("slurm", "submitit") and not any(plugin in name for name in names):
                raise InputError(f"{element}={choice} needs Hydra's {plugin} plugin: pip install {package}")
        choice = choose(element.removeprefix("hydra/"), str(choice or "basic"), names)
    # The primary config selects no experiment, so Hydra wants that one appended.
    return f"{'+' * (element == 'experiment')}{element}={spelled(choice)}"
