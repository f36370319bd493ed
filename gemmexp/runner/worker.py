"""The worker process: `python -m gemmexp.runner.worker SOCKET_FD DEVICE [IMPORT_FOLDER ...]`.

The protocol has a socket of its own, so providers may print what they like.
"""

import contextlib
import faulthandler
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from gemmexp.runner.options import why_not_taken
from gemmexp.runner.protocol import (
    Compiling,
    Lost,
    Measured,
    OccupancyQuery,
    OptionsQuery,
    Query,
    Reply,
    Running,
    Screening,
    encode,
    lost,
)
from gemmexp.spec.messages import DeviceError, DeviceLost, Outcome, ProviderSpec


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._imported: set[str] = set()
        self._watched: str | None = None
        self._output = os.dup(1)
        self._reopen_output()

    def serve(self, device: str, import_folders: Sequence[str]) -> None:
        from gemmexp.measure.bench import Bench  # brings torch, which must not be loaded before the guard's fork

        bench = Bench(device)
        sys.path[:0] = import_folders
        self.send(bench.machine)
        while True:
            request: Query = self._connection.recv()
            if isinstance(request, OccupancyQuery):
                self.send(bench.occupancy())
                continue
            if isinstance(request, OptionsQuery):
                self._import(request.provider, bench.import_module)
                self.send(Measured([Outcome(provider="", status="ok", reason=why_not_taken(request.provider))]))
                continue
            for provider in request.providers:
                self._import(provider, bench.import_module)
            self._watch(None)
            if isinstance(request, Screening):
                self.send(Measured([bench.screen(each, request.case, self._watch) for each in request.providers]))
            elif isinstance(request, Compiling):
                self.send(Measured(bench.compile(request, self._watch)))
            else:
                self.send(Measured(bench.measure(request, self._watch)))

    def send(self, reply: Reply) -> None:
        self._connection.send_bytes(encode(reply))

    def _watch(self, provider: str | None) -> None:
        if provider is None or self._watched is not None:
            self._reopen_output()
        self._watched = provider
        self.send(Running(provider, time.monotonic()))

    def _reopen_output(self) -> None:
        """The last provider may have closed or replaced the streams, or their descriptors."""
        for number in (1, 2):
            os.dup2(self._output, number)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Output(number, "w", closefd=False), errors="backslashreplace", write_through=True)
            for number in (1, 2)
        )

    def _import(self, provider: ProviderSpec, import_module: Callable[[str], object]) -> None:
        """Import apart from any case, so that a module that hangs or crashes is tried once a job, not once a case."""
        module = provider.module
        if module not in self._imported:
            self._imported.add(module)
            self.send(Running(provider.label, time.monotonic(), importing=True))
            # The bench meets an ordinary exception again, and knows which status it deserves.
            with contextlib.suppress(Exception):
                import_module(module)


class _Output(io.FileIO):
    """On a full disk, printing must not fail a provider."""

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            return super().write(data)
        return len(data)

    def close(self) -> None:
        """A library may have kept this, to log to."""


def _guard_against_orphaning(connection: Connection) -> None:
    """Kill this process group once the supervisor's end of stdin closes, as it does even after `kill -9`.

    The guard is a process because a thread would wait for ever on a provider that hangs holding the GIL.
    """
    if os.fork() == 0:
        connection.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    # A provider that asks for input gets end-of-file.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def main() -> None:
    descriptor, device, *import_folders = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    _guard_against_orphaning(connection)
    faulthandler.enable()
    server = _Server(connection)
    try:
        server.serve(device, import_folders)
    except DeviceError as error:
        server.send(lost("unavailable", str(error)))
    except DeviceLost as error:
        server.send(Lost(error.outcome))
    except BaseException as error:  # noqa: BLE001 (this boundary turns any failure, even sys.exit, into a row)
        with contextlib.suppress(Exception):
            traceback.print_exc()
        server.send(lost("error", f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
