"""One worker process as the operating system sees it: its socket, its output and its death."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gemmexp.runner import guest, host
from gemmexp.runner.protocol import Lost, Query, Reply, decode, lost

_MOST_OUTPUT_BYTES = 2**20
_EXIT_WAIT_S = 30


class WorkerProcess:
    """It has a session of its own: Ctrl-C reaches the supervisor alone, and one signal ends all that it started."""

    def __init__(self, device: str, import_folders: Sequence[Path], python: str | None = None) -> None:
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (closed by `kill`)
        self._connection, theirs = multiprocessing.Pipe()
        self._oom_kills = host.oom_kills()
        arguments = [str(theirs.fileno()), device, *map(str, import_folders)]
        program = ["-m", "gemmexp.runner.worker"] if python is None else [guest.__file__, json.dumps(_lent_folders())]
        with theirs:
            self._process = subprocess.Popen(
                [python or sys.executable, "-u", "-P", *program, *arguments],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=_environment(python),
                start_new_session=True,
            )

    def send(self, request: Query) -> None:
        self._oom_kills = host.oom_kills()
        with contextlib.suppress(OSError):  # `receive` says what became of it.
            self._connection.send(request)

    def receive(self, wait_s: float) -> Reply | None:
        try:
            if self._connection.poll(wait_s):
                return decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            return self._death()
        except ValueError as error:
            return lost("crashed", f"the worker's reply could not be read: {error}")
        # A child of the worker may keep the socket open after the worker has gone.
        if self._process.poll() is not None and not self._connection.poll():
            return self._death()
        return None

    def take_output(self) -> bytes:
        """What the process has printed since the last call; the end of it, if that is a lot."""
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(0, size - _MOST_OUTPUT_BYTES))
        output = self._output.read(_MOST_OUTPUT_BYTES)
        self._output.truncate(0)
        return output

    def kill(self) -> bytes:
        """End the process and its children, and return its last output."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process stuck in the GPU's driver can outlast SIGKILL; the run goes on without it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_EXIT_WAIT_S)
        with self._connection, self._output:
            return self.take_output()

    def _death(self) -> Lost:
        try:
            code = self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            return lost("crashed", "the worker closed its connection to the supervisor")
        if code >= 0:
            return lost("crashed", f"the worker exited with status {code}")
        if -code == signal.SIGKILL and host.oom_kills() > self._oom_kills:
            return lost("oom", "the host ran out of memory and killed the worker")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return lost("crashed", f"the worker was killed by {name} ({signal.strsignal(-code)})")


def _lent_folders() -> dict[str, str]:
    specs = filter(None, map(importlib.util.find_spec, (*guest.OURS, *guest.DEPENDENCIES)))
    return {
        spec.name: str(Path(spec.origin).parents[bool(spec.submodule_search_locations)])
        for spec in specs
        if spec.origin
    }


def _environment(python: str | None) -> dict[str, str]:
    """A worker imports what this process would, even if a notebook has changed `sys.path`.

    One in another environment imports what that one would, and finds its programs first, as if it were activated.
    """
    if python is None:
        paths = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    else:
        paths = {"PATH": os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])}
    # OpenMP threads that spin while they wait make a CPU run many times slower when its cores are shared.
    return {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **paths}
