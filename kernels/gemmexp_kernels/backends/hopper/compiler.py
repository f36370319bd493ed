"""Compiles a kernel with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cuda.bindings import nvrtc

from gemmexp_kernels import disk_cache
from gemmexp_kernels.backends.hopper.cuda_calls import checked

_CSRC = Path(__file__).with_name("csrc")
_MAIN = "main.cu"
_OPTIONS = [b"--gpu-architecture=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]


class Program(Protocol):
    @property
    def name(self) -> str:
        """The kernel's."""

    @property
    def files(self) -> dict[str, str]:
        """Which file of csrc/ is main.cu, and likewise any header that has alternatives."""

    def header(self) -> str:
        """The text of config.cuh."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """The assembler's report of registers and spills."""


@functools.cache
def _sources() -> dict[str, str]:
    return {str(file.relative_to(_CSRC)): file.read_text("utf-8") for file in _CSRC.rglob("*.cu*")}


def compile_kernel(config: Program) -> Compiled:
    chosen = {name: _sources()[file] for name, file in config.files.items()}
    headers = _sources() | chosen | {"config.cuh": config.header()}
    main = headers.pop(_MAIN).encode()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = checked(nvrtc.nvrtcCreateProgram(main, _MAIN.encode(), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)
        # NVRTC writes into these buffers, and a one-byte `bytes` would be the interpreter's own shared object.
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if status != 0:
            raise RuntimeError(f"NVRTC could not compile {config}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(bytes(cubin), report)


def cache_entry(config: Program) -> str:
    """A name in the disk cache that changes with the sources, the configuration and the compiler."""
    identity = (sorted(_sources().items()), config.header(), _OPTIONS, checked(nvrtc.nvrtcVersion()))
    return f"kernels/{config.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


def cached_cubin(config: Program) -> bytes:
    return disk_cache.fetch(cache_entry(config), lambda: compile_kernel(config).cubin)
