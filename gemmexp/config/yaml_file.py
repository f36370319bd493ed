"""Read one YAML config file as its author meant it, within fixed limits."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from gemmexp.spec.errors import InputError
from gemmexp.spec.text_file import read_text

MOST_VALUES = 50_000
"""Keys and values in one file, with its aliases written out."""
DEEPEST_NESTING = 20
MOST_INTERPOLATIONS = 100
"""In one value."""

_CURES = (
    (r" *\t", "indent with spaces, not tabs"),
    ("```", "remove the Markdown code fence"),
    (r" *\*", "put quotes round a key that starts with *"),
)
"""For a line that YAML refuses, by how it starts."""
_TAG = "tag:yaml.org,2002:"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class YamlFile:
    """`package` is from Hydra's `# @package` line, if the file has one."""

    content: dict[str, Any]
    package: str | None


class _Loader(_SafeLoader):
    """Only plain decimals are numbers. YAML 1.1 would read 010 as 8, 16:32 as 992 and 0x128 as 296."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key should be a plain name", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        # A key is always a name, even `no` or `1`.
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"^[-+]?(0|[1-9][0-9]*(_[0-9]+)*)$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"^[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)$"),
    list("-+0123456789."),
)


def read_yaml(path: Path) -> YamlFile:
    text = read_text(path, "config file", most_mb=1)
    try:
        _check_size(text)
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        written = "".join(text.split("\n")[line : line + 1])
        problem = next((cure for start, cure in _CURES if re.match(start, written)), error.problem)
        raise InputError(f"{path}, line {line + 1}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents; remove the '---' between them")
    content = documents[0] if documents else {}
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold 'key: value' lines, with a space after each colon")
    package = re.search(r"^[ \t]*#[ \t]*@package[ \t]+(\S+)[ \t]*$", text, re.MULTILINE)
    return YamlFile(content, package[1] if package else None)


def check_nesting(value: str, where: str) -> None:
    """For text that Hydra's or OmegaConf's grammar is to parse."""
    depths = itertools.accumulate((char in "[{(") - (char in ")}]") for char in value)
    if max(depths, default=0) > DEEPEST_NESTING:
        raise InputError(f"{where}: brackets are nested more than {DEEPEST_NESTING} deep")
    if value.count("${") > MOST_INTERPOLATIONS:
        raise InputError(f"{where}: one value has more than the limit of {MOST_INTERPOLATIONS} interpolations")


def _check_size(text: str) -> None:
    """Count what the file expands to from its events, before anything is built."""
    total = 0
    anchored: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            total += anchored.get(event.anchor, 0)
            if event.anchor not in anchored:
                problem = f"*{event.anchor} names no finished anchor"
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
            anchored[event.anchor] = 1
            if "${" in event.value:
                check_nesting(event.value, f"line {cast(yaml.Mark, event.start_mark).line + 1}")
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            anchored[anchor] = total - before
        if total > MOST_VALUES:
            problem = f"with its aliases written out, the file passes the limit of {MOST_VALUES:,} values"
        if len(unfinished) > DEEPEST_NESTING:
            problem = f"values are nested more than {DEEPEST_NESTING} deep"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, event.start_mark))
