"""What a release stored must open whole, and join with what is measured today.

`stored/` has one file for each release, which is never changed. A new field of a recipe, a timing policy or a
provider's YAML fails here until `load` fills it in for the older rows.
"""

import json
import shlex
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import gemmexp
from gemmexp.cli import main
from gemmexp.config.compose import Composer
from gemmexp.planning.plan import plan
from gemmexp.results.rows import RowMaker
from gemmexp.spec.messages import Machine, Outcome

STORED = sorted(Path(__file__).with_name("stored").glob("*.parquet"))
JOINED_ON = ("case_id", "splits", "recipe_options", "timing", "timing_options", "provider_options", "data")
pytestmark = pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)


def test_every_stored_value_is_loaded(file):
    stored = pq.read_table(file)
    assert gemmexp.load(file).select(stored.column_names).to_pylist() == stored.to_pylist()


def test_each_rows_command_still_means_the_same_measurement(file):
    rows = [row for row in gemmexp.load(file).to_pylist() if not row["is_baseline"]]
    assert {row["op"] for row in rows} == {"gemm", "grouped", "block_sparse", "quantize"}
    composer, machine = Composer(), Machine(host="", device="", torch_version="")
    for row in rows:
        (job,) = composer.jobs([word for word in shlex.split(row["command"]) if "=" in word])
        (planned,) = plan(job)
        outcome = Outcome(provider=row["provider"], status="unsupported")
        (today,) = RowMaker(job, "r", None).rows(planned, [outcome], machine)
        assert [today[name] for name in JOINED_ON] == [row[name] for name in JOINED_ON], row["command"]


def test_reports_still_see_which_rows_were_shrunk(file, capsys):
    assert main(["report", str(file), "--format", "json", "--section", "best"]) == 0
    lines = json.loads(capsys.readouterr().out)["best"]
    assert {line["model"] for line in lines if line["shrunk"]} == {"llama3_70b"}
