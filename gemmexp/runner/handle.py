"""One device and whichever worker serves it now: deadlines, and who was running when something went wrong."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gemmexp.runner.process import Died, WorkerProcess
from gemmexp.runner.protocol import (
    Lost,
    Measured,
    NoDevice,
    OccupancyQuery,
    OptionsQuery,
    Raised,
    Ready,
    Reply,
    Running,
)
from gemmexp.spec.messages import DeviceError, Machine, Occupancy, Outcome, Request, Status

OWN_WORK_S = 600.0
"""The least time allowed for a stretch of the worker's own work, such as loading torch or making inputs."""

_POLL_S = 0.1


class Stopped(Exception):
    """The run was interrupted."""


class Fault(Exception):
    """A request cost the worker its life. `culprit` is the label of the candidate that was running, if one was."""

    def __init__(self, outcome: Outcome, running: Running, innocent: bool) -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome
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

    def extra_worker(self) -> "WorkerHandle":
        """Another on the same device, with a worker of its own."""
        extra = WorkerHandle(self.device, self._import_folders, self._stop)
        extra.machine = self.machine
        return extra

    def within(self, python: str | None) -> "WorkerHandle":
        """The device's worker in that interpreter's environment."""
        if python is not None and python not in self.guests:
            self.guests[python] = WorkerHandle(self.device, self._import_folders, self._stop, python)
            self.guests[python].machine = self.machine
        return self if python is None else self.guests[python]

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
        try:
            reply = self._receive(process, time.monotonic() + OWN_WORK_S)
        except Died as death:
            reply = Raised(str(death))
        if isinstance(reply, Ready):
            # With device=auto, a worker that follows a lost GPU could otherwise carry on with the CPU.
            if not hasattr(self, "machine") or self.machine.device == reply.machine.device:
                self.machine, self._ready = reply.machine, True
                return process
            reply = NoDevice(f"the device was {self.machine.device}, and is now {reply.machine.device}")
        self.close()
        if isinstance(reply, NoDevice):
            raise DeviceError(reply.reason)
        cause = reply.reason if isinstance(reply, Raised) else f"no answer in {OWN_WORK_S:g} s"
        if self._python and (said := self._output.strip().splitlines()):
            cause = said[-1].decode(errors="replace")
        raise DeviceError(f"a worker could not start: {cause}")

    def attempt(self, request: Request | OptionsQuery, timeout_s: float) -> list[Outcome]:
        """Each candidate has `timeout_s` in all. After a `Fault`, the next attempt gets a new worker."""
        process = self.connect()
        try:
            return self._follow(process, request, timeout_s)
        except Fault:
            self.close()
            raise

    def occupancy(self) -> Occupancy:
        """Raises DeviceError if the worker cannot say. The next attempt then gets a new one."""
        process = self.connect()
        with contextlib.suppress(Died):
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

    def _follow(self, process: WorkerProcess, request: Request | OptionsQuery, timeout_s: float) -> list[Outcome]:
        spent_s: dict[str | None, float] = defaultdict(float)
        running = Running(None, time.monotonic())
        try:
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
                    case Lost(outcome):
                        raise Fault(outcome, running, self._innocent)
                    case Raised(reason):
                        raise self._fault(running, "error", reason)
                    case _:
                        limit = f"timeout_s={timeout_s:g}" if running.provider else f"{allowed_s:g} s"
                        raise self._fault(running, "timeout", f"not finished within {limit}")
        except Died as death:
            raise self._fault(running, death.status, str(death)) from None

    def _fault(self, running: Running, status: Status, reason: str) -> Fault:
        if running.importing:
            reason = f"while its module was imported: {reason}"
        return Fault(Outcome(provider="", status=status, reason=reason), running, self._innocent)

    def _receive(self, process: WorkerProcess, deadline_s: float) -> Reply | None:
        while not self._stop.is_set():
            reply = process.receive(_POLL_S)
            if reply is not None:
                return reply
            if time.monotonic() > deadline_s:
                return process.receive(0)
        raise Stopped
