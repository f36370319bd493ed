"""Runs the kernels' launchers with no GPU, compiling each kernel instead of launching it."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@dataclass(frozen=True)
class Built:
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


class _Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        # Triton keeps its compiled kernels by device.
        return self.arch

    def get_current_stream(self, device):
        return 0


def _resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return Built(kernel.name, registers, stack, kernel.metadata.shared, kernel.asm["ptx"])


@contextlib.contextmanager
def compiling_triton(arch):
    """Yields the list of the kernels that were built."""
    built, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        built.append(_resources(run(self, *args, grid=grid, warmup=True, **options)))

    triton.runtime.driver.set_active(_Driver(arch))
    with mock.patch.object(JITFunction, "run", compile_only):
        yield built
