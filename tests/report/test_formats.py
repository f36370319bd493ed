"""What is written, where, and from which files."""

import csv
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

from gemmexp.cli.arguments import REPORT_SECTIONS
from gemmexp.report import document

NAMES = [
    "a|b",
    "<b>x</b>",
    "`tick`",
    "[x](http://example.com)",
    "*bold* __it__",
    "@someone #1 :smile:",
    "&amp; \\|",
    "模型",
]


def test_names_stay_text_in_markdown(results):
    results.run("r1", *(results.case({name: 1}, layer=name, model=name, m=m) for m, name in enumerate(NAMES, 1)))
    tokens = MarkdownIt("commonmark").enable("table").parse(results.report("--format", "markdown"))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text", "code_inline"}
    assert set(NAMES) <= {"".join(child.content for child in children) for children in inlines}
    assert not any("@" in child.content for children in inlines for child in children if child.type == "text")


def test_names_are_never_formulas_in_csv_and_are_untouched_in_json(results):
    risky, harmless = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\tx"], ['a,"b"\nc', "a=b", "模型"]
    results.run("r1", *(results.case({"a": 1}, layer=name, m=m) for m, name in enumerate(risky + harmless, 1)))
    for section in ("rows", "best"):
        lines = csv.DictReader(io.StringIO(results.report("--format", "csv", "--section", section)))
        assert [line["layer"] for line in lines] == [f"'{name}" for name in risky] + harmless
    assert results.section("best", "layer") == [(name,) for name in risky + harmless]


@pytest.mark.parametrize("section", ["rows", "notes"])
def test_no_control_character_of_a_providers_reaches_a_csv(results, section):
    text = "a\x1b[2J\x00\x07\r\x7f\x9b\u202eb"
    results.run("r1", results.case({text: "error"}), results.case({"a": 1}, m=2, warnings=text))
    written = results.report("--format", "csv", "--section", section)
    assert written.replace("\n", "").isprintable()
    assert r"a\x1b[2J\x00\x07\r\x7f\x9b\u202eb is error" in written


def test_csv_has_every_row_and_marks_the_best(results):
    results.run("r1", results.case({"a": 2, "b": 1.25, "c": "wrong", "baseline": 1}))
    frame = pd.read_csv(io.StringIO(results.report("--format", "csv")))
    assert list(frame.status) == ["ok", "ok", "wrong", "ok"]
    assert frame[frame.best][["provider", "verdict", "median_us"]].values.tolist() == [["b", "winner", 1.25]]


def test_json_is_strict_and_has_each_summary(results):
    results.run("r1", results.case({"a": 1}, error=float("inf")))
    found = json.loads(results.report("--format", "json"), parse_constant=pytest.fail)
    assert list(found) == [name for name in REPORT_SECTIONS if name != "rows"]
    assert found["best"][0]["format_rel_l2"] is None


@pytest.mark.parametrize("times", [{"a": "crashed"}, {"baseline": 1}, {"gemmexp": 1, "baseline": "oom"}])
def test_every_section_is_written_when_there_is_little_to_say(results, times):
    results.run("r1", results.case(times), results.case(times, op="quantize", variant="plain", m=None))
    for section in REPORT_SECTIONS:
        lines = json.loads(results.report("--format", "json", "--section", section))[section]
        assert len(pd.read_csv(io.StringIO(results.report("--format", "csv", "--section", section)))) == len(lines)
        assert ("nothing for this section" in results.report("--format=markdown", "--section", section)) == (not lines)


def test_a_long_section_is_cut_unless_it_is_named(results, monkeypatch):
    monkeypatch.setattr(document, "MOST_LINES", 2)
    results.run("r1", *(results.case({"a": 1}, m=m, model=None) for m in (1, 2, 3)))
    whole, cut = (results.report("--format", "markdown", *more) for more in (["--section", "best"], []))
    assert (whole.count("| qkv |"), cut.count("| qkv |")) == (3, 2)
    assert "first 2 of 3 lines" in cut


@pytest.mark.parametrize(("name", "opening"), [("a.md", "# gemmexp"), ("new/a.CSV", '"run_id"'), ("a.txt", "NVIDIA")])
def test_the_outputs_suffix_chooses_the_format(results, tmp_path, name, opening):
    results.run("r1", results.case({"a": 1}))
    assert results.report("--output", tmp_path / name) == ""
    assert (tmp_path / name).read_text().startswith(opening)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output outputs/results/r1.parquet", "names Parquet results"),
        ("--output outputs/results/report.md", "is in the results folder"),
        ("--output outputs", "is a folder"),
        ("--output kept.md/report.md", "kept.md is not a folder"),
        ("--output kept.md --format png", "is not a folder"),
        ("--output report.xlsx", "cannot be written as .xlsx"),
        ("--output chart.svg", "name a folder"),
        ("--output kept.md --provider gemexp", "did you mean 'gemmexp'?"),
        ("--output kept.md r2", "column 'provider_options' should hold JSON objects"),
        ("--section nothing", "invalid choice"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(results, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    results.run("r1", results.case({"gemmexp": 1}))
    results.run("r2", results.case({"gemmexp": 1}), provider_options="tile=1")
    Path("kept.md").write_text("kept")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    status, out, err = results.command("report", "r1", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_charts_without_their_extra_say_what_to_install(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    status, _, err = results.command("report", "--format", "html")
    assert (status, "pip install altair vl-convert-python" in err) == (2, True)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda path: pd.read_parquet(path).to_parquet(path),
        lambda path: pd.read_parquet(path).astype({"provider": "category"}).to_parquet(path),
        lambda path: pl.read_parquet(path.read_bytes()).write_parquet(path),
        lambda path: duckdb.from_arrow(pq.read_table(path)).write_parquet(str(path)),
    ],
)
def test_results_saved_again_by_other_libraries_give_the_same_report(results, rewrite):
    path = results.run(
        "r1", results.case({"a": 1, "b": 2, "c": "oom", "baseline": 3}), results.case({"a": 1}, groups=2, m=8)
    )
    before = results.report("--format", "json")
    rewrite(path)
    assert results.report("--format", "json") == before


def test_a_column_of_the_wrong_type_is_named(results):
    path = results.run("r1", results.case({"a": 1}))
    table = pq.read_table(path)
    pq.write_table(table.drop_columns("m").append_column("m", pa.array(["many"])), path)
    assert "column 'm' of" in results.command("report", path)[2]


def test_the_benchmarks_rows_are_reported_in_every_format(results):
    script = Path(__file__).parents[2] / "benchmarks/report.py"
    benchmark = runpy.run_path(str(script))
    benchmark["write_results"](results.folder / "results", 120, 40, 10)
    assert all("expert_up" in results.report("--format", kind) for kind in benchmark["FORMATS"])
    command = [sys.executable, script, "--rows", "40", "--formats", "csv"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[1].split()[0]) == (0, "csv"), done.stderr


@pytest.mark.parametrize("kind", ["table", "markdown", "csv", "json"])
def test_files_with_few_columns_or_no_rows_are_reported(results, kind):
    old = pa.table({"schema_version": [1], "run_id": ["r0"], "case_id": ["c"], "provider": ["old"], "status": ["oom"]})
    pq.write_table(old.slice(0, 0), results.folder / "results/empty.parquet")
    assert results.command("report", results.folder)[0] == 2
    pq.write_table(old, results.folder / "results/old.parquet")
    assert "oom" in results.report("--format", kind)
    results.run("r1", results.case({"new": 1, "rival": 2}))
    assert all(word in results.report("--format", kind) for word in ("oom", "winner"))


def test_results_under_another_suffix_are_not_written_over_by_any_spelling(results, tmp_path):
    source = results.run("r1", results.case({"a": 1})).replace(tmp_path / "rows.pq")
    before = source.read_bytes()
    status, _, err = results.command("report", source, "--output", tmp_path / "absent/../rows.pq")
    assert (status, "names Parquet results" in err, source.read_bytes()) == (2, True, before)
