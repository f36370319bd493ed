"""Files that are damaged, or that a later release wrote, among sound ones."""

import pyarrow.parquet as pq
import pytest

import gemmexp


def _spoil_samples(path):
    group = pq.read_metadata(path).row_group(0)
    column = next(each for each in map(group.column, range(group.num_columns)) if "samples" in each.path_in_schema)
    with path.open("r+b") as file:
        file.seek(column.data_page_offset)
        file.write(b"\xff" * 16)


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "dangling link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "one page": _spoil_samples,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named_and_blocks_only_its_own_run(results, damage):
    old = results.run("old", results.case({"lost": 1, "too": 2}))
    DAMAGES[damage](old)
    results.run("new", results.case({"sound": 1}))
    for run in ("last", "new", results.folder):
        status, out, err = results.command("report", run)
        assert (status, "sound" in out, "lost" in out) == (0, True, False)
        assert err.count(f"cannot read {old}") == (damage != "one page" or run == results.folder)
    for arguments in (["report", "old"], ["report", old, "new"], ["compare", results.folder, "new"]):
        status, out, err = results.command(*arguments)
        assert (status, out, "old.parquet" in err) == (2, "", True)


def test_a_later_schema_is_read_but_never_in_silence(results, capsys):
    results.run("today", results.case({"a": 1}))
    later = results.run("later", results.case({"a": 2}), schema_version=2)
    for arguments in (["report"], ["report", results.folder], ["compare", "today", "later"]):
        status, out, err = results.command(*arguments)
        assert (status, "2.00" in out, err.count(f"{later} has schema_version 2")) == (0, True, 1)
    assert len(gemmexp.load(results.folder)) == 2
    assert "schema_version 2" in capsys.readouterr().err
    assert results.command("report", "today")[2] == ""
