"""Jobs through hydra-submitit-launcher. Its local launcher starts, signals and requeues them as Slurm would."""

import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from gemmexp.config.compose import Composer
from gemmexp.config.launcher import launcher_device
from gemmexp.runner.interrupts import stop_on_signal
from gemmexp.spec.errors import InputError

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

LOCAL = "hydra/launcher=submitit_local"


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_a_preempted_job_is_requeued_and_resumes_itself_and_the_sweep_ends_in_one_table(lab):
    providers = lab.providers(p={"does": "hangs", "at_m": 2})
    process = lab.start("-m", LOCAL, *providers, "recipe=bf16,fp8_block", "m=[1,2]", "output_dir=outputs")
    worker, _ = lab.hung_pids()
    job = _parent(worker)
    assert lab.calls() == {"bf16 1", "bf16 2"}
    for number in (signal.SIGTERM, signal.SIGUSR2):  # as a scheduler does, which spares no process
        (lab.folder / "pids").unlink()
        for pid in (int(worker), job):
            os.kill(pid, number)
        if number == signal.SIGTERM:
            worker, _ = lab.hung_pids()
            assert _parent(worker) == job
            (lab.folder / "go").touch()
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    assert lab.calls() == {"bf16 2", "fp8_block 1", "fp8_block 2"}
    assert len({row["sweep_id"] for row in lab.rows()}) == 1
    assert "8 rows (8 ok)" in out
    assert "hydra" not in lab.rows()[0]["command"]
    assert {path.name for path in lab.folder.iterdir()} == {"my", "outputs", "go", "contexts.txt"}
    (launch,) = (lab.folder / "outputs/launches").iterdir()
    assert launch.name.startswith(lab.rows()[0]["sweep_id"])
    assert any("Caught signal SIGUSR2" in log.read_text() for log in launch.glob("*/*_log.*"))


def test_a_job_that_cannot_run_is_named_and_ends_no_other(lab):
    (lab.folder / "machine.json").write_text('{"absent": ["cuda:7"]}')
    process = lab.start("-m", LOCAL, "hydra.sweeper.max_batch_size=2", *lab.providers(p={}), "device=cuda:7,cuda:0")
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "device=cuda:7: there is no such GPU" in errors
    assert [row["device_uuid"] for row in lab.rows()] == ["cuda:0"] * 2


def test_an_interrupt_cancels_the_job_and_keeps_its_rows(lab):
    process = lab.start(LOCAL, *lab.providers(p={"does": "hangs", "at_m": 3}), "m=[1,2,3]")
    pids = lab.hung_pids()
    process.terminate()
    _, errors = process.communicate()
    assert process.returncode == 130
    assert f"resume={lab.rows()[0]['run_id']} {LOCAL}" in errors
    assert {row["m"] for row in lab.rows()} == {1, 2}
    lab.wait_until_gone(pids)


def test_a_users_file_builds_on_the_shipped_one_and_the_command_line_beats_both(tmp_path):
    (tmp_path / "hydra/launcher").mkdir(parents=True)
    (tmp_path / "hydra/launcher/ours.yaml").write_text("defaults: slurm\nPartition: a\nadditional_parameters.b: 1")
    typed = ["+hydra/launcher=ours", "m=1", "hydra.launcher.mem_gb=8", "+hydra.launcher.additional_parameters.c=2"]
    command = Composer(tmp_path).command(typed)
    launcher = command.config.hydra.launcher
    assert (launcher._target_.rpartition(".")[2], launcher_device(command.library, "ours")) == ("SlurmLauncher", "cuda")
    options = [launcher[name] for name in ("gpus_per_node", "partition", "mem_gb", "additional_parameters")]
    assert options == [1, "a", 8, {"b": 1, "c": 2}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hydra/launcher=slrum", "did you mean 'slurm'?"),
        ("hydra.launcher.partition=a", "needs a launcher"),
        ("hydra/launcher=slurm hydra.launcher.partiton=a", "did you mean 'partition'?"),
        ("hydra/launcher=slurm +hydra.launcher.partiton=a", "did you mean 'partition'?"),
        ("hydra/launcher=slurm hydra.launcher.partition=a,b", "takes one value"),
        ("hydra/launcher=slurm hydra.launcher.mem_gb=lots", "hydra.launcher.mem_gb: Value 'lots'"),
        ("hydra/launcher=slurm hydra.launcher.nodes=2", "a job runs on one node"),
        ("hydra/launcher=slurm hydra.sweeper.max_batch_size=0", "at least 1"),
    ],
)
def test_a_bad_launcher_setting_names_its_cause(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Composer().command(overrides.split())


def test_a_job_that_ends_without_a_result_is_noticed_with_no_accounting(tmp_path, monkeypatch):
    from gemmexp.runner.slurm_queue import QueueWatcher

    (tmp_path / "squeue").write_text(f"#!/bin/sh\nexec cat {tmp_path}/queue\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    watcher, jobs = QueueWatcher(), ["7_0", "7_1", "7_2", "8_0"]
    for job in jobs:
        watcher.register_job(job)

    def ended():
        watcher.update()
        return [job for job in jobs if watcher.is_done(job, mode="cache")]

    for queue, expected in [
        ("", []),
        ("7_0|RUNNING\n7_1|SUSPENDED\n7_2|PENDING\n", []),
        ("7_0|FAILED\n7_1|REQUEUE_HOLD\n7_2|RUNNING\n", ["7_0"]),
        ("7_2|RUNNING\n8|CANCELLED\n", ["7_0", "7_1", "8_0"]),
    ]:
        (tmp_path / "queue").write_text(queue)
        assert ended() == expected
    (tmp_path / "queue").unlink()  # squeue fails, as when the controller is down
    assert ended() == ["7_0", "7_1", "8_0"]


def test_a_job_that_slurm_has_requeued_already_does_not_fail():
    def requeue(*_):
        asked.append(stop.is_set())
        raise subprocess.CalledProcessError(1, "scontrol")

    asked, stop, before = [], threading.Event(), signal.signal(signal.SIGUSR2, requeue)
    try:
        with stop_on_signal(stop, requeues=True):
            signal.raise_signal(signal.SIGUSR2)
            assert not asked
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert asked == [True]


def test_slurm_without_sbatch_is_bad_input(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(lab.folder))
    assert lab.main("hydra/launcher=slurm") == 2
    assert "sbatch is not on the PATH" in lab.err
    assert not list(lab.folder.iterdir())
