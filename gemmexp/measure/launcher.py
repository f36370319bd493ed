"""Launches a provider's calls, eagerly or as one CUDA graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch


class NotCapturable(Exception):
    pass


class Launcher:
    """A launch makes each of `calls` once. Several calls are the same work on different copies of the inputs."""

    def __init__(self, calls: Sequence[Callable[[], Any]], steps: int) -> None:
        self._calls, self.steps = calls, steps * len(calls)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: Any = None
        self.launches = 0

    def __call__(self) -> Any:
        """Returns what the first of the calls returned."""
        self.launches += 1
        if self._graph is None:
            return self._call_all()
        self._graph.replay()
        return self._captured

    def capture(self, rehearsal: Callable[[], Any]) -> None:
        """`rehearsal` is the same work, perhaps for fewer microbatches."""
        stream = _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            _rehearse(rehearsal)
            torch.cuda.synchronize()
            # A graph takes memory of its own, and during the capture none can be handed back to make room.
            if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
                torch.cuda.empty_cache()
            graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                try:
                    captured = self._call_all()
                finally:
                    graph.capture_end()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                _recover(pool)
                raise NotCapturable(str(error).partition("\n")[0]) from error
        self._graph, self._captured = graph, captured

    def release(self) -> None:
        """Back to eager launches."""
        self._graph = self._captured = None

    def _call_all(self) -> Any:
        first = self._calls[0]()
        for call in self._calls[1:]:
            call()
        return first


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _rehearse(call: Callable[[], Any]) -> None:
    """Lets libraries set up their workspaces for this stream, and finds most calls that would invalidate a capture."""
    call()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise NotCapturable("it waits for the GPU") from error
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _recover(pool: Any) -> None:
    """A failed capture leaves the allocator and the default generator believing that it is still going on."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
