"""The manual's examples, run as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from gemmexp.cli import main
from gemmexp.cli.arguments import REPORT_SECTIONS
from gemmexp.results.schema import SCHEMA

RESULTS, REPORTS = ((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("results.md", "reports.md"))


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


@pytest.mark.parametrize("library", ["pandas", "polars", "duckdb"])
def test_other_libraries_read_the_folder(outputs, library):
    (example,) = re.findall(rf"```python\n(import {library}\n.*?)```", RESULTS, re.DOTALL)
    names = {}
    exec(example, names)
    found = zip(*(names["speedups"][column] for column in ("recipe", "m", "speedup")), strict=True)
    assert list(found) == [("fp8", 16, 0.5), ("fp8", 256, 2)]


@pytest.mark.parametrize("line", re.findall(r"^gemmexp (.*)", REPORTS, re.MULTILINE))
def test_the_commands_work(outputs, capsys, line):
    assert main(shlex.split(line, comments=True)) == 0
    assert capsys.readouterr().out or "gemmexp" in Path("report.html").read_text()


@pytest.mark.parametrize("section", [name for name in REPORT_SECTIONS if name != "kept_16_bit"])
def test_each_sections_columns_are_the_promised_ones(outputs, section):
    (promised,) = re.findall(rf"^\| `{section}` \|[^|]*\| `([^`]*)` \|$", REPORTS, re.MULTILINE)
    line = json.loads(outputs.report("--format", "json", "--section", section))[section][0]
    assert [name for name in line if name not in SCHEMA.names] == promised.split()
