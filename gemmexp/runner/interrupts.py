"""Ctrl-C, SIGTERM and a lost terminal as a request to stop, so that none of them cuts a write short."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from subprocess import CalledProcessError
from typing import Any

_REQUEUE = (signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def stop_on_signal(stop: threading.Event, requeues: bool = False) -> Iterator[set[int]]:
    """Yields the signals that came. That on which submitit `requeues` a job and exits is held back until the end."""
    caught: set[int] = set()

    def catch(number: int, _: Any) -> None:
        caught.add(number)
        stop.set()

    held = [number for number in _REQUEUE if requeues and callable(signal.getsignal(number))]
    with _handling([*_ending(hangup=True), *held], catch):
        yield caught
    for number in caught & {*held}:
        with contextlib.suppress(CalledProcessError):  # `scontrol requeue` fails if Slurm has done that already.
            signal.raise_signal(number)


def raise_on_signal(hangup: bool) -> AbstractContextManager[None]:
    """KeyboardInterrupt, as for Ctrl-C."""
    return _handling(_ending(hangup), signal.default_int_handler)


def _ending(hangup: bool) -> list[int]:
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangup and not nohup else [])]


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Outside the main thread, where Python delivers no signals, this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
