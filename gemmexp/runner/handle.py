"""One device and whichever worker serves it now: deadlines, and who was running when something went wrong."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmexp.runner.process import WorkerProcess
from gemmexp.runner.protocol import Lost, Measured, OccupancyQuery, OptionsQuery, Reply, Running, lost
from gemmexp.spec.messages import DeviceError, Machine, Occupancy, Outcome, Request

OWN_WORK_S = 600.0
"""The least time allowed for a stretch of the worker's own work, such as loading torch or making inputs."""

_POLL_S = 0.1


class Stopped(Exception):
    """The run was interrupted."""


class Fault(Exception):
    """A request cost the worker its life. `culprit` is the label of the candidate that was running, if one was."""

    def __init__(self, outcome: Outcome, running: Running, innocent: bool) -> None:
        super().__init__(outcome.reason)
        during = "while its module was imported: " if running.importing else ""
        self.outcome = replace(outcome, reason=f"{during}{outcome.reason}")
        self.culprit, self.importing = running.provider, running.importing
        self.innocent = innocent
        """No provider had ever run in that worker."""


class WorkerHandle:
    """Used by one thread at a time. Any wait raises `Stopped` soon after `stop` is set."""

    machine: Machine

    def __init__(
        self, device: str, import_folders: Sequence[Path], stop: threading.Event, python: str | None = None
    ) -> None:
        self.device, self._python = device, python
        self.guests: dict[str, WorkerHandle] = {}
        """The device's workers in other environments, by their interpreters. They take turns with this one."""
        self._import_folders = import_folders
        self._stop = stop
        self._process: WorkerProcess | None = None
        self._ready = False
        self._innocent = True
        self._output = b""

    def extra_worker(self, python: str | None = None) -> "WorkerHandle":
        """Another on the same device, with a worker of its own."""
        extra = WorkerHandle(self.device, self._import_folders, self._stop, python)
        extra.machine = self.machine
        return extra

    def within(self, python: str | None) -> "WorkerHandle":
        """The device's worker in that interpreter's environment."""
        return self if python is None else self.guests.setdefault(python, self.extra_worker(python))

    def launch(self) -> WorkerProcess:
        """Start a worker if there is none, without waiting for it."""
        if self._process is None:
            try:
                self._process = WorkerProcess(self.device, self._import_folders, self._python)
            except OSError as error:
                raise DeviceError(f"a worker could not start: {error}") from None
            self._ready, self._innocent = False, True
        return self._process

    def connect(self) -> WorkerProcess:
        """A worker that is ready for a request. Raises DeviceError if there can be none."""
        process = self.launch()
        if self._ready:
            return process
        reply = self._receive(process, time.monotonic() + OWN_WORK_S)
        if isinstance(reply, Machine):
            # With device=auto, a worker that follows a lost GPU could otherwise carry on with the CPU.
            if not hasattr(self, "machine") or self.machine.device == reply.device:
                self.machine, self._ready = reply, True
                return process
            reply = lost("unavailable", f"the device was {self.machine.device}, and is now {reply.device}")
        self.close()
        if isinstance(reply, Lost) and reply.outcome.status == "unavailable":
            raise DeviceError(reply.outcome.reason)
        cause = reply.outcome.reason if isinstance(reply, Lost) else f"no answer in {OWN_WORK_S:g} s"
        if self._python and (said := self._output.strip().splitlines()):
            cause = said[-1].decode(errors="replace")
        raise DeviceError(f"a worker could not start: {cause}")

    def attempt(self, request: Request | OptionsQuery, timeout_s: float) -> list[Outcome]:
        """Each candidate has `timeout_s` in all. After a `Fault`, the next attempt gets a new worker."""
        process = self.connect()
        spent_s: dict[str | None, float] = defaultdict(float)
        running = Running(None, time.monotonic())
        process.send(request)
        while True:
            allowed_s = timeout_s - spent_s[running.provider] if running.provider else max(timeout_s, OWN_WORK_S)
            match self._receive(process, running.since_s + allowed_s):
                case Running() as following if following.since_s <= running.since_s + allowed_s:
                    spent_s[running.provider] += following.since_s - running.since_s
                    running = following
                    self._innocent &= running.provider is None
                case Measured(outcomes):
                    return outcomes
                case reply:
                    self.close()
                    limit = f"timeout_s={timeout_s:g}" if running.provider else f"{allowed_s:g} s"
                    ending = reply if isinstance(reply, Lost) else lost("timeout", f"not finished within {limit}")
                    raise Fault(ending.outcome, running, self._innocent)

    def occupancy(self) -> Occupancy:
        """Raises DeviceError if the worker cannot say. The next attempt then gets a new one."""
        process = self.connect()
        process.send(OccupancyQuery())
        if isinstance(reply := self._receive(process, time.monotonic() + OWN_WORK_S), Occupancy):
            return reply
        self.close()
        raise DeviceError("the worker did not answer")

    def take_output(self) -> bytes:
        """What this device's workers have printed since the last call."""
        output, self._output = self._output, b""
        output += self._process.take_output() if self._process else b""
        return output + b"".join(guest.take_output() for guest in self.guests.values())

    def close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            self._output += process.kill()

    def _receive(self, process: WorkerProcess, deadline_s: float) -> Reply | None:
        while not self._stop.is_set():
            reply = process.receive(_POLL_S)
            if reply is not None:
                return reply
            if time.monotonic() > deadline_s:
                return process.receive(0)
        raise Stopped
