"""The calling convention of cuda-bindings, where every function returns a status and then its results."""

from typing import Any


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver or NVRTC call: None, one value, or a tuple of several."""
    status, *results = returned
    if status != 0:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None
