"""The sections have the columns that the manual promises."""

import json
import re
from pathlib import Path

import pytest

from gemmexp.cli.arguments import REPORT_SECTIONS
from gemmexp.results.schema import SCHEMA

REPORTS = (Path(__file__).parents[2] / "docs/reports.md").read_text()


@pytest.fixture
def outputs(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results.run("r0", results.case({"a": "unsupported"}))
    results.run("r1", results.case({"a": 1, "baseline": 100}), extra='{"profiled":true}')
    times = {16: {"gemmexp": 20, "b": 40, "baseline": 10}, 256: {"gemmexp": 10, "b": 5, "baseline": 10}}
    cases = [results.case(each, m=m) for m, each in times.items()]
    results.run("r3", *cases)
    return results


@pytest.mark.parametrize("section", [name for name in REPORT_SECTIONS if name != "kept_16_bit"])
def test_each_sections_columns_are_the_promised_ones(outputs, section):
    (promised,) = re.findall(rf"^\| `{section}` \|[^|]*\| `([^`]*)` \|$", REPORTS, re.MULTILINE)
    line = json.loads(outputs.report("--format", "json", "--section", section))[section][0]
    assert [name for name in line if name not in SCHEMA.names] == promised.split()
