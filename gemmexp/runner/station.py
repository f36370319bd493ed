"""The names that the supervisor imports."""

from gemmexp.runner.handle import Stopped
from gemmexp.runner.handle import WorkerHandle as Station

__all__ = ["Station", "Stopped"]
