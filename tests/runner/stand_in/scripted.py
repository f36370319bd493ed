"""A provider for the scripted bench: it does what its options say, on the cases whose m they name."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gemmexp.measure import bench
from gemmexp.spec.messages import DeviceLost, Outcome


class Scripted:
    def __init__(self, us=2000.0, does=None, at_m=None, ahead=None, compile_s=0, caches=True):
        """`ahead` is done in place of `does` when compiling ahead. `compile_s` is reported, not spent."""
        self.us, self.does, self.at_m = us, does, at_m
        self.ahead, self.compile_s, self.caches = ahead, compile_s, caches

    def values(self, case):
        if self.does == "segfaults" and self.at_m == case.m:
            self.segfaults()
        return [1000 * (number + 1) for number in range(case.m)]

    def prepare(self, case):
        kernel = Path(f"cache/{case.recipe.name}-{case.m}" + (f"-{self.us}" if isinstance(self.us, int) else ""))
        if not self.compile_s or kernel.exists():
            return 0.01
        if self.caches:
            kernel.parent.mkdir(exist_ok=True)
            kernel.touch()
        return self.compile_s

    def compile(self, case):
        if self.ahead and self.at_m in (None, case.m):
            getattr(self, self.ahead)()
        self.prepare(case)

    def run(self, case):
        with Path("calls.txt").open("a") as calls:
            calls.write(f"{case.recipe.name} {case.m}\n")
        if self.does and self.at_m in (None, case.m):
            getattr(self, self.does)()
        return self.us

    def raises(self):
        raise RuntimeError("no [bold]luck[/] \udcff")

    def declines(self):
        raise NotImplementedError("not this case")

    def prints(self):
        print("from Python")
        os.write(1, b"from C \xff\n" * 20_000)

    def closes_streams(self):
        sys.stdout.close()
        sys.stderr.close()

    def closes_descriptors(self):
        os.closerange(1, 3)
        sys.stdout = sys.stderr = None

    def reads(self):
        input()

    def exits(self):
        os._exit(0)

    def quits(self):
        sys.exit(3)

    def segfaults(self):
        ctypes.string_at(0)

    def is_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def exits_leaving_a_child(self):
        if os.fork() == 0:
            time.sleep(600)
        os._exit(1)

    def exits_later(self):
        bench.AFTERWARDS.append(self.exits)

    def poisons(self):
        raise DeviceLost(Outcome(provider="bad", status="crashed", reason="illegal memory access"))

    def loses_the_card(self):
        Path("machine.json").write_text('{"absent": ["auto", "cuda:1"]}')
        self.exits()

    def dawdles(self):
        time.sleep(0.3)

    def hangs(self):
        """Holding the GIL, with a child, and only until the test creates `go`."""
        if not Path("go").exists():
            child = subprocess.Popen(["sleep", "600"])
            draft = Path(f"pids.{os.getpid()}")
            draft.write_text(f"{os.getpid()} {child.pid}")
            draft.rename("pids")
            ctypes.PyDLL(None).sleep(600)
