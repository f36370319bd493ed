"""The README and the performance page say what the published rows say."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gemmexp
from gemmexp.cli import main
from gemmexp.cli.arguments import parse
from gemmexp.cli.run import checked_command
from gemmexp.planning.plan import plan

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "benchmarks/performance.py"))


def test_the_pages_have_every_table_as_the_rows_give_it():
    tables, pages = (
        SCRIPT["tables"](gemmexp.load(SCRIPT["ROWS"])),
        [page.read_text("utf-8") for page in SCRIPT["PAGES"]],
    )
    assert [SCRIPT["rewritten"](page, tables) for page in pages] == pages
    assert sorted(re.findall(r"<!-- (\w+) -->", "".join(pages))) == sorted(tables)


def test_the_tables_agree_with_report(capsys):
    assert main(["report", str(SCRIPT["ROWS"]), "--section", "versus", "--format", "json"]) == 0
    lines = json.loads(capsys.readouterr().out)["versus"]
    (dense,) = (line for line in lines if (line["experiment"], line["variant"]) == ("deepseek_dense", "matmul"))
    peers = SCRIPT["tables"](gemmexp.load(SCRIPT["ROWS"]))["peers"]
    assert "| {compared} | {ratio:.2f} | {worst_ratio:.2f} |".format(**dense) in peers


def test_the_readme_shows_what_advise_prints(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    example = r"```sh\ngemmexp (advise .*?)\n```\n\n```\n(.*?)```"
    ((command, shown),) = re.findall(example, (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert main(shlex.split(command)) == 0
    printed = {line.rstrip() for line in capsys.readouterr().out.splitlines()}
    assert set(shown.splitlines()) - printed == {"..."}


def test_the_listed_runs_are_those_of_the_rows():
    listed = set()
    for line in (ROOT / "benchmarks/figures.txt").read_text("utf-8").splitlines():
        for job in checked_command(parse(["run", *line.split()])).jobs:
            names = {*job.settings.provider, *["baseline"] * job.settings.baseline} - set(job.settings.cpu_only)
            listed |= {(planned.case_id, name) for planned in plan(job) for name in names}
    rows = gemmexp.load(SCRIPT["ROWS"]).to_pylist()
    assert listed == {(row["case_id"], row["provider"]) for row in rows if "model=hf" not in row["command"]}


def test_the_rows_name_no_machine_and_no_folder():
    rows = gemmexp.load(SCRIPT["ROWS"]).to_pylist()
    assert {(row["host"], row["device_uuid"]) for row in rows} == {(None, None)}
    assert not re.findall(r"""["' =]/\w+/""", str(rows))


def test_rows_that_lack_a_headline_replace_nothing(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    command = [sys.executable, tmp_path / "benchmarks/performance.py", ROOT / "tests/results/stored/0.1.0.parquet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("nothing was changed") and "`moe_serving`" in done.stderr
    assert (tmp_path / "benchmarks/figures.parquet").read_bytes() == SCRIPT["ROWS"].read_bytes()
