"""The manual's pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    shown: str
    """The output that stands right below it."""

    @property
    def file(self):
        """Where its first line says to save it."""
        named = re.match(r"# (my/[\w/.]+)", self.code)
        return named and Path(named[1])

    @property
    def runs_anywhere(self):
        return not self.code.startswith("# on a ")

    @property
    def commands(self):
        lines = re.findall(r"^gemmexp (.*)", self.code, re.MULTILINE) if self.language == "sh" else []
        return [shlex.split(line, comments=True) for line in lines]


def text(page):
    return (ROOT / page).read_text("utf-8")


def examples(page):
    found = re.findall(r"```(\w*)\n(.*?)```(?:\n\n```text\n(.*?)```)?", text(page), re.DOTALL)
    return [Example(*parts) for parts in found]


def save(example):
    example.file.parent.mkdir(parents=True, exist_ok=True)
    example.file.write_text(example.code)
