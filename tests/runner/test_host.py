import os

import pytest

from gemmexp.runner import host

GIB = 1 << 30
UNIFIED = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/job/memory.max": f"{16 * GIB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon {4 * GIB}\nfile {11 * GIB}\n",
}
BY_CONTROLLER = {
    "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "300000\n",
    "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{16 * GIB}\n",
    "sys/fs/cgroup/memory/job/memory.stat": f"total_rss {4 * GIB}\n",
}


@pytest.mark.parametrize(("files", "cores", "free_gib"), [({}, 64, 100), (UNIFIED, 3, 12), (BY_CONTROLLER, 3, 12)])
def test_a_jobs_limits_count_and_not_the_nodes_size(tmp_path, monkeypatch, files, cores, free_gib):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {100 << 20} kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.usable_cores(tmp_path), host.free_memory_bytes(tmp_path)) == (cores, free_gib * GIB)
