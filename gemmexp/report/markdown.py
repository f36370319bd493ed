"""Chapters as GitHub's Markdown."""

import re
from collections.abc import Iterator, Sequence

from gemmexp.report.document import Chapter, Grid

# Letters, digits, inner underscores, and punctuation that starts neither markup nor a link.
_HARMLESS = re.compile(r"(?!.*www\.)(?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[-+.,;=/%()'?\u00b1])*:?", re.IGNORECASE)


def escape(text: str) -> str:
    """Any other word becomes a code span. Unlike a backslash, that also stops links, mentions and emoji."""
    return " ".join(word if _HARMLESS.fullmatch(word) else _code(word) for word in text.split(" "))


def markdown(title: str, paragraphs: Sequence[str], chapters: Sequence[Chapter]) -> str:
    blocks = [f"# {escape(title)}", *map(escape, paragraphs)]
    for chapter in chapters:
        blocks += [f"## {escape(chapter.title)}", *map(escape, chapter.paragraphs)]
        for grid in chapter.grids:
            blocks += [f"### {escape(grid.caption)}"] if grid.caption else []
            blocks.append("\n".join(_table(grid)))
        blocks += [f"    {command}" for command in chapter.commands]
    return "\n\n".join(blocks) + "\n"


def _code(word: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", word)), default=0) + 1)
    return f"{fence} {word} {fence}" if "`" in word else f"{fence}{word}{fence}"


def _table(grid: Grid) -> Iterator[str]:
    yield _line(grid.headings)
    yield f"|{'|'.join('--:' if numeric else '---' for numeric in grid.numeric)}|"
    yield from map(_line, grid.lines)


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(escape(cell).replace("|", r"\|") for cell in cells) + " |"
