"""`gemmexp advise`: choose a recipe for each layer of a model, from earlier results."""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmexp.advice.answer import Advice
from gemmexp.advice.commands import evaluating_command
from gemmexp.advice.gather import studies
from gemmexp.advice.mixes import Goal
from gemmexp.advice.plans import plan_of, plan_text
from gemmexp.advice.study import Study
from gemmexp.cli.destination import check_destination, writing
from gemmexp.cli.report import name_unfinished, ranked
from gemmexp.report.document import Chapter
from gemmexp.report.markdown import markdown
from gemmexp.report.terminal import print_chapters
from gemmexp.report.text import make_console, plain
from gemmexp.results.cases import best_providers
from gemmexp.results.catalogs import without_hash
from gemmexp.results.ranking import COLUMNS
from gemmexp.results.store import find
from gemmexp.spec.errors import InputError
from gemmexp.spec.values import SYNTHETIC_DATA


def execute(options: Namespace) -> int:
    output: Path | None = options.output and options.output.expanduser()
    files = find(options.runs or ["last"], options.output_dir)
    if output:
        check_destination(output, files, is_folder=False)
    ranking = ranked(files, options, (*COLUMNS, "command"))
    goal = Goal(options.max_error, options.minimize)
    found = _chosen(list(studies(ranking, best_providers(ranking))), options)
    advices = {number: Advice(study, goal) for number, study in found.items()}
    written = [_write_plan(advices[_one_to_plan(found)], output)] if output else []
    if options.format == "json":
        print(json.dumps([{"setting": number} | advice.data() for number, advice in advices.items()], indent=1))
    else:
        labels = {number: f"Setting {number}. " if len(advices) > 1 else "" for number in advices}
        chapters = [each for number, advice in advices.items() for each in advice.chapters(labels[number])] + written
        if options.format == "markdown":
            print(markdown("gemmexp advice", [], chapters), end="")
        else:
            print_chapters(chapters, make_console())
    name_unfinished(files)
    return 0


def _chosen(every: Sequence[Study], options: Namespace) -> dict[int, Study]:
    """By their numbers, which `--tokens` does not change."""
    if not every:
        raise InputError("these results have no linear layer to advise on; run a model with op=gemm variant=layer")
    found = dict(enumerate(every, 1))
    if options.setting is not None:
        if options.setting not in found:
            raise InputError(f"there is no setting {options.setting}, only:{_list(found)}")
        found = {options.setting: found[options.setting]}
    if options.tokens:
        measured = sorted({count for study in found.values() for count in study.tokens})
        if unknown := [count for count in options.tokens if count not in measured]:
            raise InputError(f"--tokens {unknown[0]} was not measured; choose from {', '.join(map(str, measured))}")
        narrowed = {
            number: [count for count in study.tokens if count in options.tokens] for number, study in found.items()
        }
        found = {number: replace(found[number], tokens=tokens) for number, tokens in narrowed.items() if tokens}
    return found


def _one_to_plan(found: dict[int, Study]) -> int:
    """Of one model, real data goes before synthetic data, and a choice of recipes before the checkpoint's alone."""
    numbers = list(found)
    if len({(without_hash(study.setting["model"]), study.setting["device"]) for study in found.values()}) == 1:
        numbers = [each for each in numbers if any(one.swept for one in found[each].recipes.values())] or numbers
        numbers = [each for each in numbers if found[each].setting["data"] not in SYNTHETIC_DATA] or numbers
    if len(numbers) > 1:
        raise InputError(f"a plan is for one model in one setting; choose with --setting NUMBER:{_list(found)}")
    return numbers[0]


def _list(found: dict[int, Study]) -> str:
    return "".join(f"\n  {number}  {study.caption}" for number, study in found.items())


def _write_plan(advice: Advice, path: Path) -> Chapter:
    study = advice.study
    tokens = ", ".join(map(str, study.tokens))
    comments = [f"{advice.headline}, at {tokens} tokens.", study.caption, "Any other module stays in 16 bits."]
    with writing(path) as file:
        file.write(plan_text(plan_of(study, advice.planned), comments).encode())
    command = evaluating_command(study, str(path))
    said = [study.caption, *["Errors add up over layers, so check the plan on the whole model:"] * bool(command)]
    return Chapter(plain(f"The plan is in {path}"), said, [], [command] if command else [])
