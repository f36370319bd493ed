"""Kernels are compiled ahead when that pays, and nothing of it reaches a row."""

import json
import re
import signal

import pytest

from gemmexp.runner import ahead, host

JIT = {"compile_s": 6}


def _m(cases):
    return f"m=[{','.join(map(str, range(1, cases + 1)))}]"


def _pauses(lab):
    return [tuple(map(int, found)) for found in re.findall(r"of (\d+) case\(s\) in (\d+) process", lab.err)]


def _compiled_while_measuring(lab):
    return sorted(row["m"] for row in lab.rows() if (row["prepare_s"] or 0) > 1)


def _workers(lab):
    return [line.split()[0] for line in (lab.folder / "contexts.txt").read_text().splitlines()]


def _all_well(lab):
    return {(row["status"], row["warnings"]) for row in lab.rows()} == {("ok", None)}


@pytest.fixture(autouse=True)
def _a_host_of_three_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)
    monkeypatch.setattr(host, "free_memory_bytes", lambda: 64 << 30)


def test_a_cold_cache_is_filled_in_one_pause_and_a_warm_one_needs_none(lab):
    arguments = [*lab.providers(jit=JIT, built={}), _m(20)]
    assert lab.main(*arguments) == 0
    assert _pauses(lab) == [(17, 3)]
    assert "Compiled ahead for 17 case(s)" in lab.err
    assert _compiled_while_measuring(lab) == [1, 2, 3]
    assert len(lab.rows()) == 60
    assert _all_well(lab)
    lab.wait_until_gone(_workers(lab))

    assert lab.main(*arguments) == 0
    assert not _pauses(lab)


@pytest.mark.parametrize("settings", [["compile_ahead=0"], ["profile=true"], ["device=cpu"], [_m(6)]])
def test_there_is_no_pause_where_it_is_unwanted_or_too_few_cases_remain(lab, settings):
    sizes = [] if settings[0].startswith("m=") else [_m(20)]
    assert lab.main(*lab.providers(jit=JIT), *sizes, *settings) == 0
    assert len(_workers(lab)) == 1


def test_a_long_run_pauses_again_only_when_it_meets_new_kernels(lab, monkeypatch):
    monkeypatch.setattr(ahead, "_CASES_PER_PROCESS", 4)
    (lab.folder / "cache").mkdir()
    for m in range(30, 81):
        (lab.folder / f"cache/fp8_block-{m}").touch()
    assert lab.main(*lab.providers(jit=JIT), _m(80)) == 0
    assert _pauses(lab) == [(12, 3), (12, 3)]
    assert _compiled_while_measuring(lab) == [1, 2, 3, 16, 17]


def test_a_provider_that_gains_nothing_costs_a_sweep_one_pause(lab):
    assert lab.main("-m", *lab.providers(slow=JIT | {"caches": False}), _m(20), "seed=0,1") == 0
    assert _pauses(lab) == [(17, 3)]


def test_a_number_starts_that_many_at_once_and_a_resume_may_change_it(lab):
    assert lab.main(*lab.providers(jit=JIT), _m(5), "device=cpu", "compile_ahead=4") == 0
    assert _pauses(lab) == [(5, 4)]
    assert not _compiled_while_measuring(lab)
    assert lab.main("resume=last", "compile_ahead=0") == 0
    assert len(lab.rows()) == 10


def test_cases_left_when_a_pause_runs_out_of_time_get_another(lab, monkeypatch):
    monkeypatch.setattr(ahead, "_SCHEDULING_S", 0)
    assert lab.main(*lab.providers(jit=JIT), _m(5), "compile_ahead=2") == 0
    assert _pauses(lab) == [(5, 2), (3, 2), (1, 1)]
    assert not _compiled_while_measuring(lab)


def test_several_cards_all_wait_for_the_pause(lab):
    assert lab.main(*lab.providers(jit={"compile_s": 30}), _m(30), "device=[cuda:0,cuda:1]") == 0
    assert len(_pauses(lab)) == 1
    assert len(_compiled_while_measuring(lab)) < 15
    assert len(lab.rows()) == 60
    assert _all_well(lab)


@pytest.mark.parametrize(("card_gib", "host_gib", "processes"), [(2, 64, [2]), (80, 7, [2]), (1, 64, []), (80, 4, [])])
def test_the_processes_fit_the_cards_memory_and_the_hosts(lab, monkeypatch, card_gib, host_gib, processes):
    (lab.folder / "machine.json").write_text(json.dumps({"free_bytes": card_gib << 30}))
    monkeypatch.setattr(host, "free_memory_bytes", lambda: host_gib << 30)
    assert lab.main(*lab.providers(jit=JIT), _m(20), "shapes=w:128:128") == 0
    assert [count for _, count in _pauses(lab)] == processes


@pytest.mark.parametrize("fault", ["segfaults", "hangs"])
def test_a_fault_there_costs_no_row_and_the_other_kernels_are_still_compiled(lab, fault):
    assert lab.main(*lab.providers(bad={"ahead": fault}, jit=JIT), _m(8), "compile_ahead=2", "timeout_s=2") == 0
    assert _all_well(lab)
    assert not _compiled_while_measuring(lab)
    assert len(_workers(lab)) <= 1 + 2 * 2
    lab.wait_until_gone(_workers(lab))


def test_a_card_that_takes_one_process_only_is_measured_as_usual(lab):
    (lab.folder / "machine.json").write_text('{"exclusive": true}')
    assert lab.main(*lab.providers(jit=JIT), _m(20)) == 0
    assert len(_pauses(lab)) == 1
    assert len(_compiled_while_measuring(lab)) == 20
    assert _all_well(lab)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_in_a_pause_leaves_no_worker(lab, number, status):
    process = lab.start(*lab.providers(p={"ahead": "hangs"}), _m(4), "compile_ahead=2")
    pids = lab.hung_pids()
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    lab.wait_until_gone([*pids, *_workers(lab)])
    assert lab.main("resume=last", "compile_ahead=0") == 0
    assert len(lab.rows()) == 8
