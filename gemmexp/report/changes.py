"""A comparison of two runs, as Markdown that fits a pull request's comment."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from gemmexp.report.document import Chapter, Grid
from gemmexp.report.markdown import markdown
from gemmexp.report.notes import shortened
from gemmexp.report.text import amount, counted, plain, setting, work
from gemmexp.results.comparison import Comparison, Loss, Pair
from gemmexp.results.schema import Row, json_object

_MOST_LINES = 40
_VERDICTS = ("slower", "faster", "same", "unsure")
_TELLING = ("device", "timing", "data", "seed", "out_dtype", "grad_dtype", "microbatches")
_METHOD = (
    "The change is in time, from A to B, less the drift that the baseline shows. The margin is how far two runs of "
    "the same code could differ: a row is slower or faster only beyond it."
)


def comparison_markdown(found: Comparison, names: Sequence[str], fail_above: float | None) -> str:
    tally = Counter(pair.change.verdict for pair in found.pairs)
    counts = [*(f"{tally[verdict]:,} {verdict}" for verdict in _VERDICTS), f"{len(found.losses):,} lost or wrong"]
    paragraphs = [plain(f"A is {names[0]}, and B is {names[1]}."), f"Rows: {', '.join(counts)}, {found.gained:,} new."]
    if fail_above is not None:
        slower = f"{counted(len(found.regressions(fail_above)), 'row')} slower by more than {fail_above:g}%"
        outcome = "Failed" if found.fails(fail_above) else "Passed"
        unsure = f" The change in {counted(tally['unsure'], 'row')} is unsure." if tally["unsure"] else ""
        paragraphs.insert(0, f"{outcome}: {slower}, and {len(found.losses):,} lost or wrong.{unsure}")
    if ratios := found.baseline_ratios:
        middle, low, high = (_percent(pick(ratios)) for pick in (statistics.median, min, max))
        paragraphs.append(f"The baselines' times changed by {middle} (from {low} to {high}).")
    elif found.pairs:
        paragraphs.append("Without baselines in both runs, only large changes can be told from drift.")
    rows = [pair.after for pair in found.pairs] + [loss.row for loss in found.losses]
    varying = [name for name in _TELLING if len({row[name] for row in rows} - {None}) > 1]
    losses = [_loss(loss, varying, found) for loss in found.losses]
    chapters = [_chapter("Lost or wrong", ("case", "provider", "A", "B", "reason"), losses)]
    for verdict in _VERDICTS:
        pairs = [pair for pair in found.pairs if pair.change.verdict == verdict]
        pairs.sort(key=lambda pair: -abs(math.log(pair.change.ratio)))
        headings = ("case", "provider", "A (us)", "B (us)", "change", "margin")
        chapters.append(_chapter(verdict.capitalize(), headings, [_pair(pair, varying, found) for pair in pairs], 4))
    changed = [(each.name, ", ".join(each.before), ", ".join(each.after)) for each in found.environment]
    chapters.insert(0, _chapter("What changed in the environment", ("what", "A", "B"), changed))
    paragraphs += [_METHOD] if changed else ["Nothing changed in the recorded environment.", _METHOD]
    return markdown("gemmexp compare", paragraphs, [chapter for chapter in chapters if chapter.grids[0].lines])


def _chapter(title: str, headings: Sequence[str], lines: Sequence[Sequence[str]], figures: int = 0) -> Chapter:
    """The last `figures` columns are numbers."""
    numeric = [index >= len(headings) - figures for index in range(len(headings))]
    cut = [f"The first {_MOST_LINES} of {len(lines):,}."] if len(lines) > _MOST_LINES else []
    shown = [[shortened(plain(cell)) for cell in line] for line in lines[:_MOST_LINES]]
    return Chapter(title, cut, [Grid("", headings, numeric, shown)])


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _who(row: Row, varying: Sequence[str], found: Comparison) -> tuple[str, str]:
    options = json_object(row["provider_options"], "provider_options") if row["provider"] in found.swept else {}
    provider = " ".join([str(row["provider"]), *(f"{key}={value}" for key, value in options.items())])
    return ", ".join(filter(None, (work(row), setting(row, varying)))), provider


def _pair(pair: Pair, varying: Sequence[str], found: Comparison) -> tuple[str, ...]:
    margin = f"{pair.change.margin:.1%}" if math.isfinite(pair.change.margin) else "too few samples"
    times = amount(pair.before["median_us"]), amount(pair.after["median_us"])
    return *_who(pair.after, varying, found), *times, _percent(pair.change.ratio), margin


def _loss(loss: Loss, varying: Sequence[str], found: Comparison) -> tuple[str, ...]:
    statuses = (str(row["status"]) if row else "absent" for row in (loss.before, loss.after))
    return *_who(loss.row, varying, found), *statuses, loss.row["reason"] or ""
