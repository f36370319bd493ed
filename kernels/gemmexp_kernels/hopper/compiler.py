"""Compiles the main loop with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
import hashlib
from dataclasses import dataclass
from importlib import resources

from cuda.bindings import nvrtc

from gemmexp_kernels import disk_cache
from gemmexp_kernels.hopper.config import KernelConfig
from gemmexp_kernels.hopper.cuda_calls import checked

_MAIN = "main_loop.cu"
_OPTIONS = [b"--gpu-architecture=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """The assembler's report of registers and spills."""


@functools.cache
def _sources() -> dict[str, str]:
    files = resources.files("gemmexp_kernels.hopper").iterdir()
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}


def compile_kernel(config: KernelConfig) -> Compiled:
    headers = _sources() | {"config.cuh": config.header()}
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


def cached_cubin(config: KernelConfig) -> bytes:
    """The kernel's machine code, compiled at most once for each source, configuration and compiler."""
    identity = (sorted(_sources().items()), config.header(), _OPTIONS, checked(nvrtc.nvrtcVersion()))
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return disk_cache.fetch(f"kernels/{config.name}-{digest}", lambda: compile_kernel(config).cubin)
