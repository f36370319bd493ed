import subprocess
import sys
from pathlib import Path

import pytest

from gemmexp_kernels import disk_cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_made_once_and_again_if_damaged(folder):
    assert disk_cache.fetch("kernels/a", lambda: b"first") == b"first"
    assert disk_cache.fetch("kernels/a", lambda: b"second") == b"first"
    (folder / "kernels/a").write_bytes((folder / "kernels/a").read_bytes()[:-1])
    assert disk_cache.fetch("kernels/a", lambda: b"third") == b"third"


def test_processes_that_race_only_ever_read_whole_entries(folder):
    script = """
import sys
from gemmexp_kernels import disk_cache
for _ in range(40):
    disk_cache.write("a", sys.argv[1].encode() * 500_000)
    content = disk_cache.read("a")
    assert len(content) == 500_000 and len(set(content)) == 1
"""
    library = Path(disk_cache.__file__).parents[1]
    racers = [subprocess.Popen([sys.executable, "-c", script, letter], cwd=library) for letter in "abcd"]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert [file.name for file in folder.iterdir()] == ["a"]


def test_a_folder_that_cannot_be_made_falls_back_with_a_warning(folder, tmp_path, monkeypatch):
    folder.write_text("a file is in the way")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="set GEMMEXP_CACHE_DIR"):
        disk_cache.write("a", b"kept")
        assert disk_cache.read("a") == b"kept"
