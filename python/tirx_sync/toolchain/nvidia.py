"""NVIDIA's compilers, run on text: CUDA to PTX or a cubin, and a cubin to SASS.

They come from NVIDIA's wheels or, failing that, from a system toolkit. None needs a GPU.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..diagnostics import Finding, Location, SyncError
from .line_info import SOURCE_NAME, locate, read_marks, relocate

_INSTALL = "pip install cuda-bindings 'cuda-toolkit[nvrtc,cudart,cccl,crt]==13.*'"

# One header from each of the runtime, crt and cccl wheels.
_NEEDED_HEADERS = ("cuda_fp16.h", "crt/host_defines.h", "cccl/cuda/std/cstdint")

# Parsing these takes nine tenths of a small kernel's compile time. They do not depend on what
# precedes them, so they can move to the top of the source, where NVRTC precompiles them.
_HEAVY_INCLUDE = re.compile(
    r"^ *(#include <(?:cuda/barrier|cuda/std/type_traits"
    r"|cooperative_groups\.h|cuda_fp\d+\.h|cuda_bf16\.h)>)",
    re.MULTILINE,
)

# NVRTC defines a thousand constants of the C++ library in every module, used or not.
_LIBRARY_CONSTANT = re.compile(r"^\.global \.align \d+ \.\w+ (_ZN\w+).*;\n", re.MULTILINE)

# What TVM's CUDA expects from the host headers that NVRTC lacks.
_HOST_DEFINITIONS = (
    "".join(f"using cuda::std::{u}int{bits}_t;" for u in ("", "u") for bits in (8, 16, 32, 64)),
    "typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;",
    "#define __asm__ asm",
    "#define __volatile__ volatile",
    "#ifndef INFINITY",
    "#define INFINITY cuda::std::numeric_limits<float>::infinity()",
    "#endif",
)


def wheel_roots() -> list[Path]:
    """The folders into which NVIDIA's CUDA 13 wheels are installed."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    return [root for folder in folders or () if (root := Path(folder, "cu13")).is_dir()]


def _system_roots() -> Iterator[Path]:
    for variable in ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"):
        if os.environ.get(variable):
            yield Path(os.environ[variable])
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")


def find_headers() -> list[Path]:
    """The include folders of the first installation that has every header TVM needs."""
    installations = [[root / "include" for root in wheel_roots()]]
    for root in _system_roots():
        installations.append([root / "include", *root.glob("targets/*/include")])
    for folders in installations:
        if all(any((folder / name).is_file() for folder in folders) for name in _NEEDED_HEADERS):
            return [folder for folder in folders if folder.is_dir()]
    raise RuntimeError(f"the CUDA 13 headers were not found; install them with: {_INSTALL}")


def find_nvdisasm() -> Path:
    folders = [str(root / "bin") for root in (*wheel_roots(), *_system_roots())]
    if found := shutil.which("nvdisasm", path=os.pathsep.join(folders)) or shutil.which("nvdisasm"):
        return Path(found)
    raise RuntimeError("nvdisasm was not found; install it with: pip install nvidia-cuda-nvdisasm")


@functools.cache
def load_nvrtc() -> Any:
    """NVRTC's Python binding, with its library loaded."""
    try:
        # The binding takes a library that is loaded already. It looks for wheels in
        # site-packages alone, and so would miss those on PYTHONPATH or behind a .pth file.
        for root in wheel_roots():
            if (library := root / "lib" / "libnvrtc.so.13").is_file():
                ctypes.CDLL(str(library))
                break
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"NVRTC was not found; install it with: {_INSTALL}") from error
    if major < 13:
        raise RuntimeError(f"NVRTC must be 13.0 or later, got {major}.{minor}; run: {_INSTALL}")
    return nvrtc


def compile_ptx(cuda: str, arch: str, *, line_info: bool = False) -> str:
    """Compile CUDA source to PTX.

    With ``line_info``, its ``.loc`` directives name the Python lines that are marked in ``cuda``.
    """
    if line_info:
        ptx = relocate(_compile_ptx(cuda, arch, "--generate-line-info"), cuda)
    else:
        ptx = _compile_ptx(cuda, arch)
    mentions = collections.Counter(re.findall(r"_ZN\w+", ptx))
    return _LIBRARY_CONSTANT.sub(lambda match: match[0] if mentions[match[1]] > 1 else "", ptx)


def _compile_ptx(cuda: str, arch: str, *extra_options: str) -> str:
    nvrtc = load_nvrtc()
    options = [f"--gpu-architecture={arch.replace('sm', 'compute')}", *extra_options]
    return _text(_run_nvrtc(cuda, arch, options, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[0])


def compile_cubin(cuda: str, arch: str) -> tuple[bytes, str]:
    """Compile CUDA source to the cubin that TVM would load. Also return what ptxas reported."""
    nvrtc = load_nvrtc()
    options = [f"--gpu-architecture={arch}"]
    try:
        return _run_nvrtc(cuda, arch, options, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    except _AssemblerError as error:
        what, instruction = _read_ptxas_error(str(error), _compile_ptx(cuda, arch))
    where = None
    if instruction and read_marks(cuda):
        where = locate(instruction, _compile_ptx(cuda, arch, "--generate-line-info"), cuda)
    raise SyncError(Finding("ptxas", "error", what, where))


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        result = subprocess.run([find_nvdisasm(), "-c", file.name], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr.strip().partition("\n")[0] or "nvdisasm failed")
    return result.stdout


def _tvm_options() -> list[str]:
    """The options that TVM gives NVRTC, with the environment variables that it honours."""
    ptxas = [
        "-v",
        "--register-usage-level=" + os.environ.get("TVM_CUDA_PTXAS_REG_LEVEL", "10"),
        "--warn-on-local-memory-usage",
        *shlex.split(os.environ.get("TVM_CUDA_PTXAS_EXTRA_OPTS", "")),
    ]
    return [
        "--device-as-default-execution-space",
        "--device-int128",
        "--use_fast_math",
        *(
            f"-D__NV_SILENCE_{side}DEPRECATION_{end}="
            for side in ("", "HOST_")
            for end in ("BEGIN", "END")
        ),
        *(f"--ptxas-options={option}" for option in ptxas),
        *shlex.split(os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")),
    ]


class _Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="tirx-sync-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@functools.lru_cache(maxsize=8)
def _precompiled_headers(_arch: str, *_includes: str) -> _Scratch:
    """Where NVRTC keeps one precompiled header, which is 60 MB and valid in this process alone."""
    return _Scratch()


class _AssemblerError(Exception):
    """ptxas refused what NVRTC made. The argument is its log."""


def _run_nvrtc(
    cuda: str, arch: str, options: Sequence[str], get_size: Callable, get_output: Callable
) -> tuple[bytes, str]:
    nvrtc = load_nvrtc()
    includes = ["#include <cuda/std/cstdint>", "#include <cuda/std/limits>"]
    includes += dict.fromkeys(_HEAVY_INCLUDE.findall(cuda))
    body = re.sub(r"(?m)^ *#include <cuda\.h> *$", "", cuda)
    source = "\n".join([*includes, *_HOST_DEFINITIONS, "#line 1", body])

    scratch = _precompiled_headers(arch, *includes)
    options = [*options, *_tvm_options()]
    options += [f"-I{path}" for folder in find_headers() for path in (folder, folder / "cccl")]
    # The driver's cache would skip ptxas, and with it the report of registers and spills.
    options += ["--no-cache", "--pch", f"--pch-dir={scratch.path}", "--pch-messages=false"]

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), SOURCE_NAME.encode(), 0, None, None)

    def read(size: Callable, get: Callable) -> bytes:
        data = bytearray(size(program)[1])
        get(program, data)
        return bytes(data)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        log = _text(read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if not failed:
            return read(get_size, get_output), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if re.search(r"^ptxas .*(error|fatal) *:", log, re.MULTILINE):
        raise _AssemblerError(log)
    raise _explain_nvrtc(log or failed.name, cuda, arch)


def _text(data: bytes | bytearray) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def _explain_nvrtc(log: str, cuda: str, arch: str) -> SyncError:
    """The first error of an NVRTC log, with the line of CUDA that it quotes."""
    match = re.search(
        r"^(?:(.+)\((\d+)\): |.*?)(?:\w+ )?error ?[#\d-]*: (.*(?:\n +\S.*)?)", log, re.M
    )
    what = match[3] if match else log.strip().partition("\n")[0]
    location = Location(match[1], int(match[2])) if match and match[1] else None
    if location and location.file == SOURCE_NAME:
        location = read_marks(cuda).get(location.line, location)
    message = f"NVRTC cannot compile the kernel for {arch}: {what}"
    return SyncError(Finding("nvrtc", "error", message, location))


def _read_ptxas_error(log: str, ptx: str) -> tuple[str, str]:
    """A message for the first error of a ptxas log, and the line of PTX that it names, if any."""
    match = re.search(r"(?:line (\d+); )?(?:error|fatal) *: (.*)", log)
    what = "ptxas refuses the kernel: " + (match[2] if match else log.strip().partition("\n")[0])
    if not (match and match[1]):
        return what, ""
    instruction = ptx.split("\n")[int(match[1]) - 1].strip()
    return f"{what}, in `{' '.join(instruction.split())}`", instruction
