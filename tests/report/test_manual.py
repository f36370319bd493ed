"""The manual's queries, on a folder that has failed and profiled rows, and the columns that it promises."""

import json
import re
import shutil
from pathlib import Path

import pytest

from gemmexp.cli import main
from gemmexp.cli.arguments import REPORT_SECTIONS
from gemmexp.results.schema import SCHEMA
from tests.manual.pages import examples, text

REPORTS = text("docs/reports.md")


@pytest.fixture
def outputs(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results.run("r0", results.case({"a": "unsupported"}))
    results.run("r1", results.case({"a": 1, "baseline": 100}), extra='{"profiled":true}')
    times = {16: {"gemmexp": 20, "b": 40, "baseline": 10}, 256: {"gemmexp": 10, "b": 5, "baseline": 10}}
    cases = [results.case(each, m=m) for m, each in times.items()]
    shutil.move(results.run("r2", *cases), "before.parquet")
    results.run("r3", *cases)
    return results


@pytest.mark.parametrize(
    ("library", "folder"),
    [("pandas", "outputs/results"), ("polars", "outputs/results"), ("duckdb", "outputs/results/*.parquet")],
)
def test_other_libraries_read_the_folder(outputs, library, folder):
    (code,) = (each.code for each in examples("docs/guides/analysis.md") if each.code.startswith(f"import {library}"))
    exec(code.replace("benchmarks/figures.parquet", folder), names := {})
    found = zip(*(names["speedups"][column] for column in ("recipe", "m", "speedup")), strict=True)
    assert list(found) == [("fp8", 16, 0.5), ("fp8", 256, 2)]


@pytest.mark.parametrize("command", [command for each in examples("docs/reports.md") for command in each.commands])
def test_the_commands_work(outputs, capsys, command):
    assert main(command) == 0
    assert capsys.readouterr().out or "gemmexp" in Path("report.html").read_text()


@pytest.mark.parametrize("section", [name for name in REPORT_SECTIONS if name != "kept_16_bit"])
def test_each_sections_columns_are_the_promised_ones(outputs, section):
    (promised,) = re.findall(rf"^\| `{section}` \|[^|]*\| `([^`]*)` \|$", REPORTS, re.MULTILINE)
    line = json.loads(outputs.report("--format", "json", "--section", section))[section][0]
    assert [name for name in line if name not in SCHEMA.names] == promised.split()
