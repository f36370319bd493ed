"""The cores and memory that this process may use, within the limits of its container or Slurm job."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _control_groups(root, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def free_memory_bytes(root: Path = _ROOT) -> int:
    """Files that the system holds in memory count as free."""
    available = re.search(r"^MemAvailable: +(\d+) kB", _text(root / "proc/meminfo"), re.MULTILINE)
    free = int(available[1]) << 10 if available else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    for folder in _control_groups(root, "memory"):
        used = re.search(r"^(?:anon|total_rss) (\d+)", _text(folder / "memory.stat"), re.MULTILINE)
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            free = min(free, limit - (int(used[1]) if used else 0))
    return max(free, 0)


def oom_kills() -> int:
    """How many processes Linux has killed for want of memory; 0 elsewhere."""
    found = re.search(r"^oom_kill (\d+)", _text(_ROOT / "proc/vmstat"), re.MULTILINE)
    return int(found[1]) if found else 0


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in either version of the hierarchy."""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controllers and controller)
            yield from (top / folder for folder in (Path(group), *Path(group).parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those in the files that exist. No limit is written as max or -1, and gives none."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
