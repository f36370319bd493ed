"""However a run ends, its finished rows stay and the rest can be measured."""

import errno
import json
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pandas as pd
import pytest

from gemmexp.cli.arguments import parse
from gemmexp.cli.run import checked_command
from gemmexp.runner import dispatch
from gemmexp.runner.journal import Journal
from gemmexp.runner.resume import runs_of
from gemmexp.runner.supervisor import Summary, Supervisor

SWEEP = ("-m", "recipe=bf16,fp8_block", "m=[1,2,3]")


def _keys(rows):
    return sorted((row["recipe"], row["m"], row["provider"]) for row in rows)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_keeps_the_rows_ends_the_worker_and_can_be_resumed(lab, number, status):
    process = lab.start(*SWEEP, *lab.providers(p={"does": "hangs", "at_m": 3}))
    pids = lab.hung_pids()
    assert lab.main("resume=last") == 2
    assert "still being measured" in lab.err
    process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == status
    assert "Traceback" not in errors
    lab.wait_until_gone(pids)
    kept = pd.read_parquet("outputs/results")
    if number == signal.SIGKILL:
        assert {1} <= set(kept.m) <= {1, 2}
    else:
        assert set(kept.m) == {1, 2}
        assert f"resume={kept.sweep_id[0]}" in errors

    lab.calls()
    (lab.folder / "go").touch()
    assert lab.main("resume=last") == 0
    assert lab.calls() == {"bf16 3", "fp8_block 1", "fp8_block 2", "fp8_block 3"}
    rows = lab.rows()
    assert _keys(rows) == [(r, m, p) for r in ("bf16", "fp8_block") for m in (1, 2, 3) for p in ("baseline", "p")]
    assert (rows[0]["run_id"], rows[0]["timestamp"]) == (kept.run_id[0], kept.timestamp[0])
    assert [file.suffix for file in (lab.folder / "outputs/results").iterdir()] == [".parquet"] * 2


def test_finished_cases_are_published_while_another_hangs(lab, monkeypatch):
    monkeypatch.setattr(dispatch, "_PUBLISH_EVERY_S", 1.0)
    monkeypatch.setattr(dispatch, "_PUBLISH_SHARE", math.inf)

    def watch():
        try:
            lab.hung_pids()
            lab.wait_for(lambda: {row["m"] for row in lab.rows()} == {1, 2})
        finally:
            stop.set()

    stop = threading.Event()
    jobs = checked_command(parse(["run", "m=[1,2,3]", *lab.providers(p={"does": "hangs", "at_m": 3})])).jobs
    with ThreadPoolExecutor(1) as pool, Supervisor(Summary(), mock.Mock(), stop) as supervisor:
        watching = pool.submit(watch)
        supervisor.begin(runs := runs_of(jobs, sweep=False))
        supervisor.measure(runs[0])
        watching.result()
    assert lab.main("report") == 0
    assert "did not finish" in lab.err
    (lab.folder / "go").touch()
    assert (lab.main("resume=last"), lab.main("report"), lab.err) == (0, 0, "")


def test_a_full_disk_leaves_readable_results_and_can_be_resumed(lab, monkeypatch):
    arguments = [*lab.providers(p={}), "m=[1,2,3]"]
    append, fsync = Journal.append, os.fsync

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def append_until_full(journal, rows, placeholder):
        if rows[0]["m"] == 3:
            with next(lab.folder.glob("outputs/runs/*/journal.jsonl")).open("a") as file:
                file.write('{"placeholder":false,"rows":[{"sche')
            monkeypatch.setattr(os, "fsync", no_space)
            no_space(None)
        append(journal, rows, placeholder)

    monkeypatch.setattr(Journal, "append", append_until_full)
    assert lab.main(*arguments) == 1
    assert "No space left on device" in lab.err
    assert "resume=r" in lab.err
    assert 1 in set(pd.read_parquet("outputs/results").m)

    monkeypatch.setattr(Journal, "append", append)
    monkeypatch.setattr(os, "fsync", fsync)
    lab.calls()
    assert lab.main(*arguments, "resume=last") == 0
    assert lab.calls() == {"fp8_block 3"}
    assert [row["m"] for row in lab.rows()] == [1, 1, 2, 2, 3, 3]


def test_cases_after_a_lost_card_get_rows_which_a_resume_replaces(lab):
    assert lab.main(*lab.providers(p={"does": "loses_the_card", "at_m": 2}), "m=[1,2,3]", "baseline=false") == 1
    assert lab.statuses("m") == {(1,): "ok", (2,): "crashed", (3,): "error"}
    assert "was lost" in lab.rows()[2]["reason"]
    (lab.folder / "machine.json").unlink()
    lab.main("resume=last")
    assert [row["status"] for row in lab.rows()] == ["ok", "crashed", "ok"]


def test_resume_takes_another_card_of_the_same_model_and_nothing_else(lab):
    arguments = [*lab.providers(p={}), "m=8"]
    assert lab.main(*arguments, "device=cuda:0") == 0
    before = lab.rows()
    resume = f"resume={before[0]['run_id']}"
    assert lab.main(resume, "device=cuda:1", "timeout_s=9") == 0

    assert lab.main(*arguments, resume, "seed=1") == 2
    assert "seed was 0 and is now 1" in lab.err
    assert lab.main("-m", *arguments, resume, "seed=0,1") == 2
    assert "has 1 job(s)" in lab.err
    assert lab.main(resume + "x") == 2
    assert f"did you mean {before[0]['run_id']!r}" in lab.err
    (lab.folder / "machine.json").write_text('{"device": "Other GPU"}')
    assert lab.main(resume) == 2
    assert "it ran on Test GPU, and this is Other GPU" in lab.err
    lab.providers(p={"_target_": "scripted.Other"})
    assert lab.main(resume) == 2
    assert "provider.p.target was" in lab.err
    assert lab.rows() == before


def test_resume_takes_a_run_from_before_a_key_existed_unless_the_key_is_now_set(lab):
    arguments = [*lab.providers(p={}), "m=8"]
    assert lab.main(*arguments) == 0
    (file,) = lab.folder.glob("**/run.json")
    manifest = json.loads(file.read_text())
    assert (manifest["work"].pop("seed"), manifest["work"]["timing"].pop("warmup_calls")) == (0, 1)
    file.write_text(json.dumps(manifest))
    assert lab.main(*arguments, "resume=last", "seed=1") == 2
    assert lab.main(*arguments, "resume=last", "timing.warmup_calls=2") == 2
    assert "timing.warmup_calls was 1 and is now 2" in lab.err
    assert lab.main("resume=last") == 0


def test_a_moved_output_folder_is_resumed_where_it_is(lab):
    assert lab.main(*lab.providers(p={}), "output_dir=first") == 0
    (lab.folder / "first").rename("outputs")
    for file in lab.folder.glob("outputs/results/*"):
        file.unlink()
    assert lab.main("resume=last") == 0
    assert len(lab.rows()) == 2
    assert not (lab.folder / "first").exists()


def test_resume_with_no_runs_says_so(lab):
    assert lab.main("resume=last") == 2
    assert "there are no runs in" in lab.err
