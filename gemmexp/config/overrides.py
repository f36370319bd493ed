"""Overrides as people type them, rewritten into the exact ones that Hydra needs for each job."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from gemmexp.config.job import Settings, key_of
from gemmexp.config.library import GROUPS, Library
from gemmexp.config.source import provider_named, select
from gemmexp.spec.errors import InputError, choose, fold

MOST_JOBS = 1000

_KEYS = ("experiment", *Settings.model_fields)
_LISTS = ("provider", "variant", "shapes", "layers", "m", "tp", "ep", "groups", "routing", "splits", "device")
_PATHS = ("output_dir", "model.path", "data")
_ELSEWHERE = {
    "n": "give weights as shapes=[NAME:N:K]",
    "k": "give weights as shapes=[NAME:N:K]",
    "hydra": "of Hydra's own settings only the launcher's are used; see output_dir=, --config-dir and -m",
}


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


def integer_list(override: str) -> list[int] | None:
    """The value of an axis given as plain integers. Hydra's parser takes 2 s for every thousand, so these skip it."""
    key, _, value = override.partition("=")
    number = r" *(0|[1-9][0-9]{0,17}) *"
    if key in ("m", "tp", "ep", "groups", "splits") and re.fullmatch(rf"\[{number}(,{number})*\]", value):
        return [int(item) for item in value[1:-1].split(",")]
    return None


def expand(typed: Sequence[str], multirun: bool, library: Library, loader: ConfigLoader) -> list[tuple[str, ...]]:
    """The overrides of each job. Of two for one key, the later wins."""
    parser = OverridesParser.create(config_loader=loader)
    by_key: dict[str, list[str]] = {}
    for text in typed:
        line = _with_exact_key(text, library)
        if integer_list(line):
            by_key[key_of(line)] = [line]
            continue
        override = parse_override(parser, line)
        key = override.key_or_group
        lines = _swept(override, text, multirun) if override.is_sweep_override() else [str(override.input_line)]
        if key in GROUPS:
            lines = [_selection(library, key, parser.parse_override(line).value()) for line in lines]
        by_key[key] = list(dict.fromkeys(lines))
    if math.prod(map(len, by_key.values())) > MOST_JOBS:
        raise InputError(
            f"the sweep has more than the limit of {MOST_JOBS} jobs; a list such as m=[1,2] stays in one job"
        )
    return list(itertools.product(*by_key.values()))


def _with_exact_key(text: str, library: Library) -> str:
    written, equals, value = text.strip().partition("=")
    deleting = written.startswith("~")
    if not (equals or deleting) or not key_of(written):
        raise InputError(f"{text!r} is not a key=value setting; quote a list that has spaces in it: 'm=[1, 2]'")
    head, dot, rest = key_of(written).strip().partition(".")
    if cure := _ELSEWHERE.get(fold(head).partition("/")[0]):
        raise InputError(f"unknown key {key_of(written)!r}; {cure}")
    head = choose("key", head, _KEYS)
    if dot and head not in GROUPS[1:]:
        raise InputError(f"unknown key {key_of(written)!r}; {head} has no keys inside it")
    if dot and head == "provider":
        name, inner, option = rest.partition(".")
        rest = f"{provider_named(library, name)}{inner}{option}"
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
    return f"{'++' if adding else ''}{key}={value}"


def parse_override(parser: OverridesParser, line: str) -> Override:
    """Parse `line`, quoting its values if they hold what Hydra's grammar takes only in quotes, such as é, ( or =."""
    key, _, value = line.partition("=")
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
            return parser.parse_overrides([attempt])[0]
        except HydraException:
            continue
    raise InputError(
        f"cannot read {line.lstrip('+')!r}; check its brackets and quotes, and quote a list that has spaces"
    )


def _swept(override: Override, text: str, multirun: bool) -> list[str]:
    key = override.key_or_group
    if not multirun:
        listed = text.partition("=")[2]
        as_list = f", or give one job a list: '{key}=[{listed}]'" if key in _LISTS and "(" not in listed else ""
        raise InputError(f"{text} has several values; add -m to sweep them{as_list}")
    if not override.is_discrete_sweep():
        raise InputError(f"{text}: a sweep needs a list of values or a range(), not an interval")
    try:
        values = list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
    except (HydraException, ValueError) as error:
        raise InputError(f"{text}: {error}") from None
    if not values:
        raise InputError(f"{text} gives no values to sweep")
    return [f"{override.get_key_element()}={value}" for value in values]


def _selection(library: Library, group: str, choice: Any) -> str:
    chosen = select(library, group, choice)
    value = quote(chosen) if isinstance(chosen, str) else f"[{','.join(map(quote, chosen))}]"
    # The primary config selects no experiment, so Hydra wants that one appended.
    return f"{'+' if group == 'experiment' else ''}{group}={value}"
