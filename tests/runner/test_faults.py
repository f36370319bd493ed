"""Whatever a provider does, it costs its own row and no other."""

import pandas as pd
import pytest

from gemmexp.results.schema import SCHEMA


@pytest.mark.parametrize(
    ("does", "status", "reason"),
    [
        ("raises", "error", "no [bold]luck[/]"),
        ("reads", "error", "EOF"),
        ("quits", "error", "SystemExit: 3"),
        ("exits", "crashed", "exited with status 0"),
        ("segfaults", "crashed", "SIGSEGV"),
        ("is_killed", "crashed", "SIGKILL"),
        ("exits_leaving_a_child", "crashed", "exited with status 1"),
        ("exits_later", "crashed", "between this provider's calls"),
        ("poisons", "crashed", "illegal memory access"),
    ],
)
def test_a_fault_costs_one_row(lab, does, status, reason):
    providers = lab.providers(before={}, bad={"does": does, "at_m": 2}, after={"us": 1000})
    assert lab.main(*providers, "m=[1,2,3]") == 1
    rows = lab.rows()
    (failed,) = (row for row in rows if row["status"] != "ok")
    assert len(rows) == 12
    assert (failed["provider"], failed["m"], failed["status"], failed["median_us"]) == ("bad", 2, status, None)
    assert reason in failed["reason"]
    assert reason in lab.out
    assert [row["speedup"] for row in rows if row["m"] == 2] == [1.5, None, 3.0, 1.0]


def test_a_hang_is_a_timeout_and_leaves_no_process(lab):
    assert lab.main(*lab.providers(bad={"does": "hangs"}, good={}), "timeout_s=2") == 1
    assert lab.statuses("provider") == {("bad",): "timeout", ("good",): "ok", ("baseline",): "ok"}
    assert "timeout_s=2" in lab.rows()[0]["reason"]
    lab.wait_until_gone(lab.hung_pids())


def test_the_timeout_adds_up_one_providers_calls_and_not_its_neighbours(lab):
    assert lab.main(*lab.providers(slow={"does": "dawdles"}, good={}), "timeout_s=2", "baseline=false") == 1
    assert lab.statuses("provider") == {("slow",): "timeout", ("good",): "ok"}


@pytest.mark.parametrize(("code", "status"), [("os._exit(7)", "crashed"), ("time.sleep(600)", "timeout")])
def test_a_fatal_import_is_tried_once(lab, code, status):
    providers = lab.providers(bad={"_target_": "fatal.Mine"}, good={})
    (lab.folder / "my/fatal.py").write_text(f"import os, time\nopen('imports', 'a', 1).write('once\\n')\n{code}\n")
    assert lab.main(*providers, "m=[1,2,3]", "timeout_s=2") == 1
    bad = [row for row in lab.rows() if row["status"] != "ok"]
    assert [(row["provider"], row["status"]) for row in bad] == [("bad", status)] * 3
    assert "imported" in bad[2]["reason"]
    assert (lab.folder / "imports").read_text() == "once\n"


def test_printing_goes_to_the_log(lab):
    assert lab.main(*lab.providers(loud={"does": "prints"})) == 0
    (log,) = lab.folder.glob("outputs/runs/*/worker.log")
    assert b"from Python" in log.read_bytes()
    assert b"from C" in log.read_bytes()
    assert "from Python" not in lab.out + lab.err


def test_closing_the_output_silences_nobody_else(lab):
    providers = lab.providers(a={"does": "closes_streams"}, b={"does": "closes_descriptors"}, loud={"does": "prints"})
    assert lab.main(*providers) == 0
    (log,) = lab.folder.glob("outputs/runs/*/worker.log")
    assert b"from Python" in log.read_bytes()


def test_a_sweep_outlives_a_job_that_raises_and_one_that_dies(lab):
    assert lab.main("-m", *lab.providers(p={"does": None}), "provider.p.does=raises,exits,null", "baseline=false") == 1
    rows = lab.rows()
    assert [row["status"] for row in rows] == ["error", "crashed", "ok"]
    assert len({row["run_id"] for row in rows}) == 3
    assert len({row["sweep_id"] for row in rows}) == 1
    assert lab.out.count("TFLOP/s") == 1
    assert "p does=exits" in lab.out


def test_a_first_job_that_is_all_unsupported_hides_no_column(lab):
    assert lab.main("-m", *lab.providers(p={"does": None}), "provider.p.does=declines,null", "baseline=false") == 0
    frame = pd.read_parquet("outputs/results")
    assert list(frame.columns) == SCHEMA.names
    assert list(frame.status) == ["unsupported", "ok"]
    assert frame.median_us[1] == 2000
    assert len(frame.samples_us[1]) == 10


def test_measuring_only_the_baseline_is_a_failure_unless_that_was_asked(lab):
    assert lab.main(*lab.providers(p={"does": "declines"})) == 1
    assert "none of the providers could be measured" in lab.err
    assert lab.main("provider=[]") == 0
