import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gemmexp
from gemmexp.cli import main

STAND_IN = Path(__file__).with_name("stand_in")


class Lab:
    """A working folder whose workers use the scripted bench. The processes, signals and files are real."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.processes = []

    def providers(self, **entries):
        """The arguments that select these scripted providers, each given by its options."""
        (self.folder / "my/provider").mkdir(parents=True, exist_ok=True)
        content = {name: {"_target_": "scripted.Scripted", **options} for name, options in entries.items()}
        (self.folder / "my/provider/all.yaml").write_text(json.dumps(content))
        return ["--config-dir", "my", "provider=all"]

    def main(self, *arguments):
        status = main(arguments)
        self.out, self.err = self._capsys.readouterr()
        return status

    def start(self, *arguments, **options):
        process = subprocess.Popen(
            [sys.executable, "-m", "gemmexp", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
        )
        self.processes.append(process)
        return process

    def rows(self):
        return gemmexp.load("outputs/results").to_pylist()

    def statuses(self, *columns):
        return {tuple(row[name] for name in columns): row["status"] for row in self.rows()}

    def calls(self):
        """The recipe and m of the cases that providers ran since the last look."""
        file = self.folder / "calls.txt"
        lines = set(file.read_text().splitlines()) if file.exists() else set()
        file.unlink(missing_ok=True)
        return lines

    def hung_pids(self):
        self.wait_for((self.folder / "pids").exists)
        return (self.folder / "pids").read_text().split()

    def wait_until_gone(self, pids):
        def gone(pid):
            try:
                return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
            except OSError:
                return True

        self.wait_for(lambda: all(map(gone, pids)))

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.delenv("COLUMNS", raising=False)
    lab = Lab(tmp_path, capsys)
    yield lab
    for process in lab.processes:
        process.kill()
        process.communicate()
