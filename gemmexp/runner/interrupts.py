"""Ctrl-C, SIGTERM and a lost terminal as a request to stop, so that none of them cuts a write short."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any


def stop_on_signal(stop: threading.Event) -> AbstractContextManager[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    return _handling(numbers, lambda *_: stop.set())


def raise_on_sigterm() -> AbstractContextManager[None]:
    """KeyboardInterrupt, as for Ctrl-C."""
    return _handling([signal.SIGTERM], signal.default_int_handler)


@contextlib.contextmanager
def stop_before_requeue(stop: threading.Event) -> Iterator[None]:
    """Hold back the signals on which submitit requeues a job and exits, until the body has stopped in good order."""
    numbers = [number for number in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(number))]
    held: list[int] = []

    def hold(number: int, _: Any) -> None:
        held.append(number)
        stop.set()

    with _handling(numbers, hold):
        yield
    if held:
        signal.raise_signal(held[0])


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
