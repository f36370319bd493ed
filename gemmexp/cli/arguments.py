"""The subcommands and their flags. Flags may stand anywhere among the overrides."""

import argparse
import contextlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gemmexp import __version__
from gemmexp.config.library import GROUPS, Library
from gemmexp.spec.errors import InputError, choose

_EXAMPLES = """\
other commands (each has its own --help):
  gemmexp plan [KEY=VALUE ...]   list the cases without measuring them
  gemmexp tune [KEY=VALUE ...]   find and store the fastest kernel configs for this GPU
  gemmexp report [RUN ...]       sum up earlier results, as text, data or charts
  gemmexp advise [RUN ...]       choose a recipe for each layer of a model
  gemmexp compare RUN_A RUN_B    say what became faster or slower
  gemmexp evaluate MODEL ...     what a recipe or a plan does to a model's predictions
  gemmexp doctor                 check this machine and its providers

examples:
  gemmexp +experiment=smoke
  gemmexp +experiment=deepseek_moe recipe=fp8_block
  gemmexp -m +experiment=deepseek_moe recipe=bf16,fp8_block
  gemmexp op=grouped 'shapes=[up:2048:7168]' 'm=[512,4096]' groups=8 routing=zipf
  gemmexp resume=last

keys: op variant shapes layers m tp ep groups routing splits top_k activation
  microbatches bias out_dtype grad_dtype data text text_tokens seed baseline
  cpu_only device timeout_s output_dir compile_ahead profile resume tag,
  and these config groups:
"""

REPORT_FORMATS = ("table", "markdown", "csv", "json", "html", "png", "svg")
REPORT_SECTIONS = (
    *("models", "kept_16_bit", "crossovers", "providers", "versus"),
    *("versus_cases", "best", "notes", "rows"),
)
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
PRINTING: dict[str, tuple[list[str], dict[str, Any]]] = {
    "--cfg": (["-c"], {"choices": ("job", "hydra", "all"), "help": "print the composed config instead of running it"}),
    "--resolve": ([], {"action": "store_true", "help": "with --cfg: resolve its interpolations"}),
    "--package": (["-p"], {"metavar": "KEY", "help": "with --cfg: print only this part"}),
    "--info": (["-i"], {"choices": _INFO, "help": "say how Hydra composes the config; alone, it says all"}),
    "--hydra-help": ([], {"action": "store_true", "help": "Hydra's own help"}),
    "--shell-completion": (["-sc"], {"action": "store_true", "help": 'eval "$(gemmexp -sc install=bash)"'}),
}
"""Hydra's flags that measure nothing."""
FILTERS = ("layer", "recipe", "provider", "tag")
_RUN = "a run id, a sweep id, a Parquet file, a folder, or last"


def _value(expected: str, convert: Callable[[str], Any], fits: Callable[[Any], object]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if fits(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return read


def _is_amount(value: float) -> bool:
    return 0 <= value < math.inf


def _whole(text: str) -> int:
    """Digits alone, where `int` would also take a sign or underscores."""
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _counts(text: str) -> list[int]:
    return [_whole(part.strip()) for part in text.strip("[]").split(",")]


def _fraction(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


_TOKENS = _value("a whole number of 2 or more", _whole, lambda count: count >= 2)
_COUNTS = _value("whole numbers, such as 16 or 1,16,256", _counts, bool)
_DEVICE = _value("auto, cpu, cuda or cuda:N", str.lower, re.compile(r"auto|cpu|cuda(:[0-9]+)?").fullmatch)
_ERROR = _value("an error of 0 or more, such as 0.05 or 5%", _fraction, _is_amount)
_PERCENT = _value("a percentage of 0 or more, such as 5 or 2.5", lambda text: float(text.removesuffix("%")), _is_amount)


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, found: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if getattr(found, self.dest) not in (None, value):
            parser.error(f"{self.option_strings[0]} takes one folder, and was given twice")
        setattr(found, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, epilog=epilog, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def add_config_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, in Hydra's override syntax")
        self.add_argument("-m", "--multirun", action="store_true", help="one job for each combination of a=1,2 b=3,4")
        folder = ("--config-dir", "-cd", "--config-path", "-cp")
        self.add_argument(*folder, type=Path, action=_Once, metavar="DIR", help="a folder of your own config files")
        self.add_argument("--config-name", "-cn", metavar="NAME", help="a file at the top of that folder to start from")

    def add_filters(self, *kinds: str) -> None:
        group = self.add_argument_group("filters", "Each takes names or patterns such as 'fp8_*', with commas between.")
        for kind in kinds:
            # A report's --provider has another meaning.
            flags = [f"--{kind}s", *([] if f"--{kind}" in self._option_string_actions else [f"--{kind}"])]
            group.add_argument(*flags, dest=f"{kind}s", action="append", metavar="NAMES", help=f"only these {kind}s")

    def add_max_error(self) -> None:
        limit = "the largest format_token_p99 that advice allows a layer (0.05)"
        self.add_argument("--max-error", type=_ERROR, default=0.05, metavar="E", help=limit)

    def add_output_dir(self) -> None:
        self.add_argument("--output-dir", default="outputs", metavar="DIR", help="where ids are looked up (outputs)")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The result's `command` names the module of this package that executes it."""
    command = "run"
    if arguments and arguments[0].isalpha():
        try:
            command, arguments = choose("command", arguments[0], _PARSERS), arguments[1:]
        except InputError as error:
            raise InputError(f"{error} (settings are written KEY=VALUE)") from None
    # Left alone, --info would take the next override for its topic.
    pairs = itertools.zip_longest(arguments, arguments[1:], fillvalue="")
    arguments = ["--info=all" if each in ("--info", "-i") and after not in _INFO else each for each, after in pairs]
    return _PARSERS[command]().parse_intermixed_args(arguments, argparse.Namespace(command=command))


def _run_parser() -> _Parser:
    groups = "".join(f"  {group}: {' '.join(Library().names(group))}\n" for group in GROUPS)
    parser = _Parser("gemmexp", "Check and time matrix multiplications, and keep the results.", _EXAMPLES + groups)
    parser.add_config_arguments()
    for flag, (short, options) in PRINTING.items():
        parser.add_argument(flag, *short, **options)
    parser.add_argument("--run", "-r", action="store_true", help="one job, as without -m")
    parser.add_argument("--version", action="version", version=f"gemmexp {__version__}")
    return parser


def _plan_parser() -> _Parser:
    parser = _Parser("gemmexp plan", "List the cases at full size, and what would be skipped, without measuring.")
    parser.add_config_arguments()
    parser.add_argument("--format", type=str.lower, choices=["table", "json"], default="table")
    return parser


def _tune_parser() -> _Parser:
    parser = _Parser("gemmexp tune", "Measure the candidate kernel configs of the cases, and store the fastest.")
    parser.add_config_arguments()
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to write the table, if not in the cache")
    return parser


def _report_parser() -> _Parser:
    parser = _Parser("gemmexp report", "Sum up earlier results. Only their Parquet files are needed.")
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{_RUN} (the default)")
    parser.add_argument("--format", type=str.lower, choices=REPORT_FORMATS, help="by --output's suffix, or else table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="in place of stdout; for png and svg, a folder")
    sections = f"only this part, at full length: {', '.join(REPORT_SECTIONS)}"
    parser.add_argument("--section", type=str.lower, choices=REPORT_SECTIONS, metavar="NAME", help=sections)
    parser.add_argument("--provider", metavar="NAME", help="whom the versus sections set against the rest (gemmexp)")
    parser.add_max_error()
    parser.add_filters(*FILTERS)
    parser.add_output_dir()
    return parser


def _advise_parser() -> _Parser:
    parser = _Parser("gemmexp advise", "From earlier results, choose the recipe that each layer of a model should use.")
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{_RUN} (the default)")
    parser.add_max_error()
    parser.add_argument("--minimize", type=str.lower, choices=["time", "memory"], default="time")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the plan, as YAML for evaluate and convert")
    parser.add_argument("--format", type=str.lower, choices=["table", "markdown", "json"], default="table")
    parser.add_argument("--tokens", type=_COUNTS, action="extend", metavar="N,...", help="only these token counts")
    parser.add_argument("--setting", type=int, metavar="NUMBER", help="only this one, of several models or settings")
    parser.add_filters("recipe", "provider", "tag")
    parser.add_output_dir()
    return parser


def _compare_parser() -> _Parser:
    parser = _Parser("gemmexp compare", "Say what is faster, slower or lost in RUN_B, as Markdown.")
    parser.add_argument("before", metavar="RUN_A", help=_RUN)
    parser.add_argument("after", metavar="RUN_B", help="the run to judge against RUN_A")
    failing = "exit with 1 if a row is slower by more than this, lost or wrong"
    parser.add_argument("--fail-above", type=_PERCENT, metavar="PERCENT", help=failing)
    parser.add_argument("--allow-mixed", action="store_true", help="compare across GPUs, timing policies or data")
    parser.add_output_dir()
    return parser


def _evaluate_parser() -> _Parser:
    parser = _Parser("gemmexp evaluate", "Convert a model, and compare its predictions with those of the 16-bit one.")
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="a text like those it will see")
    several: dict = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--recipe", metavar="NAME", help="for all but the output head and the routers", **several)
    parser.add_argument("--plan", type=Path, metavar="FILE", help="patterns and their recipes, from advise", **several)
    parser.add_argument("--max-tokens", type=_TOKENS, default=4096, metavar="N", help="read from the text (4096)")
    parser.add_argument("--context", type=_TOKENS, default=512, metavar="N", help="tokens in a window (512)")
    parser.add_argument("--format", type=str.lower, choices=["table", "json"], default="table")
    parser.add_argument("--device", type=_DEVICE, default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help="a folder with your own recipe/")
    return parser


def _doctor_parser() -> _Parser:
    parser = _Parser("gemmexp doctor", "Check this machine, and say which providers can run on it.")
    parser.add_argument("--device", type=_DEVICE, default="auto", help="auto (the default), cpu, cuda or cuda:N")
    return parser


_PARSERS = {
    "run": _run_parser,
    "plan": _plan_parser,
    "tune": _tune_parser,
    "report": _report_parser,
    "advise": _advise_parser,
    "compare": _compare_parser,
    "evaluate": _evaluate_parser,
    "doctor": _doctor_parser,
}
