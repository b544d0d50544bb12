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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import rules
from ..diagnostics import Location, SyncError
from . import cache, nvrtc_call, prelude
from .line_info import SOURCE_NAME, erase_marks, locate, read_marks, relocate

_INSTALL = "pip install cuda-bindings 'cuda-toolkit[nvrtc,nvfatbin,cudart,cccl,crt]==13.*'"

# One header from each of the runtime, crt and cccl wheels.
_NEEDED_HEADERS = ("cuda_fp16.h", "crt/host_defines.h", "cccl/cuda/std/cstdint")

# NVRTC defines a thousand constants of the C++ library in every module, used or not.
_LIBRARY_CONSTANT = re.compile(r"^\.global \.align \d+ \.\w+ (_ZN\w+).*;\n", re.MULTILINE)

_PTXAS_ERROR = re.compile(r"^ptxas .*(error|fatal) *:", re.MULTILINE)
# The C++ library's headers would not mend these.
_FINAL_ERROR = re.compile(f"{_PTXAS_ERROR.pattern}|open source file", re.MULTILINE)

# The options that give NVRTC more files to read.
_FILE_OPTION = re.compile(r"-I|--?(include|pre-include|options-file|optf)|@")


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


def find_nvcc() -> Path:
    """The first nvcc of CUDA 13: on the path, in a toolkit, or from NVIDIA's wheel."""
    for folder in (None, *(str(root / "bin") for root in (*_system_roots(), *wheel_roots()))):
        if found := shutil.which("nvcc", path=folder):
            if (
                "release 13."
                in subprocess.run([found, "-V"], capture_output=True, text=True).stdout
            ):
                return Path(found)
    raise RuntimeError(
        "no nvcc of CUDA 13 was found; install g++, and then nvcc with: "
        "pip install 'cuda-toolkit[nvcc]==13.*'"
    )


def _wheel_nvrtc() -> Path | None:
    libraries = (root / "lib" / "libnvrtc.so.13" for root in wheel_roots())
    return next(filter(Path.is_file, libraries), None)


@functools.cache
def load_nvrtc() -> Any:
    """NVRTC's Python binding, with its library loaded."""
    try:
        # The binding takes a library that is loaded already. It looks for wheels in
        # site-packages alone, and so would miss those on PYTHONPATH or behind a .pth file.
        if library := _wheel_nvrtc():
            ctypes.CDLL(str(library))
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
        ptx = relocate(raw_ptx(cuda, arch, "--generate-line-info"), cuda)
    else:
        ptx = raw_ptx(cuda, arch)
    mentions = collections.Counter(re.findall(r"_ZN\w+", ptx))
    return _LIBRARY_CONSTANT.sub(lambda match: match[0] if mentions[match[1]] > 1 else "", ptx)


def raw_ptx(cuda: str, arch: str, *extra_options: str) -> str:
    """The PTX as ptxas gets it, so that the line numbers in its log apply."""
    return _compile(cuda, arch, "PTX", extra_options)[0].rstrip(b"\0").decode(errors="replace")


def compile_cubin(cuda: str, arch: str, *extra_options: str) -> tuple[bytes, str]:
    """Compile CUDA source to the cubin that TVM would load. Also return what ptxas reported."""
    try:
        return _compile(cuda, arch, "CUBIN", extra_options)
    except _AssemblerError as error:
        what, instruction = _read_ptxas_error(str(error), raw_ptx(cuda, arch, *extra_options))
    where = None
    if instruction and read_marks(cuda):
        ptx = raw_ptx(cuda, arch, *extra_options, "--generate-line-info")
        where = locate(ptx.find(instruction), ptx, cuda)
    raise SyncError(rules.finding("ptxas", what, where))


def bundle(cubins: Mapping[str, bytes]) -> bytes:
    """A fat binary of one cubin for each target, from which the driver picks."""
    name = "libnvfatbin.so.13"
    folders = (
        root / lib for root in (*wheel_roots(), *_system_roots()) for lib in ("lib", "lib64")
    )
    try:
        library = ctypes.CDLL(next((str(f / name) for f in folders if (f / name).is_file()), name))
    except OSError as error:
        raise RuntimeError(f"nvFatbin was not found; install it with: {_INSTALL}") from error

    def call(function: str, *args: object) -> None:
        if status := getattr(library, function)(*args):
            raise RuntimeError(f"{function} failed with status {status}")

    handle, size = ctypes.c_void_p(), ctypes.c_size_t()
    call("nvFatbinCreate", ctypes.byref(handle), None, ctypes.c_size_t(0))
    try:
        for arch, cubin in cubins.items():
            number = arch.removeprefix("sm_").encode()
            call("nvFatbinAddCubin", handle, cubin, ctypes.c_size_t(len(cubin)), number, number)
        call("nvFatbinSize", handle, ctypes.byref(size))
        call("nvFatbinGet", handle, binary := ctypes.create_string_buffer(size.value))
        return binary.raw
    finally:
        call("nvFatbinDestroy", ctypes.byref(handle))


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin."""
    nvdisasm = find_nvdisasm()

    def run() -> bytes:
        with tempfile.TemporaryFile() as file:
            file.write(cubin)
            file.flush()
            command = [str(nvdisasm), "-c", "/dev/stdin"]
            result = subprocess.run(command, stdin=file, capture_output=True)
        if result.returncode:
            first_line = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise RuntimeError(first_line or "nvdisasm failed")
        return result.stdout

    return cache.get_or_make((cache.fingerprint([nvdisasm]), cubin), run).decode(errors="replace")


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


class _AssemblerError(Exception):
    """ptxas refused what NVRTC made. The argument is its log."""


@functools.cache
def _fingerprint(*headers: Path) -> str:
    """The compiler and its headers. With the wheel installed, this does not load the compiler."""
    libraries = set(filter(None, [_wheel_nvrtc()]))
    if not libraries:
        load_nvrtc()
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        libraries |= set(map(Path, re.findall(r"(?m) (/.*/libnvrtc\.so.*)$", maps.read())))
    return cache.fingerprint([*sorted({library.resolve() for library in libraries}), *headers])


def _compile(
    cuda: str, arch: str, form: nvrtc_call.Form, extra_options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """NVRTC's output and its log, from the cache if they are there."""
    text = erase_marks(cuda)  # A kernel that moves in its file is still the same kernel.
    headers, tvm_options = find_headers(), _tvm_options()
    options = [
        f"--gpu-architecture={arch.replace('sm', 'compute') if form == 'PTX' else arch}",
        *tvm_options,
        *(f"-I{path}" for folder in headers for path in (folder, folder / "cccl")),
        *extra_options,
        "--no-cache",  # The driver's cache would skip ptxas, and its report of registers.
    ]
    lean, full = prelude.lean(text), prelude.full(text)

    def run() -> bytes:
        nvrtc = load_nvrtc()
        result = nvrtc_call.run(nvrtc, lean, options, form) if lean else None
        if result is None or (result.output is None and not _FINAL_ERROR.search(result.log)):
            key = (arch, *extra_options, *tvm_options, *prelude.includes(text))
            result = nvrtc_call.run_with_header(nvrtc, full, options, form, key)
        if result.output is not None:
            return result.log.encode() + b"\0" + result.output
        if _PTXAS_ERROR.search(result.log):
            raise _AssemblerError(result.log)
        raise _explain_nvrtc(result.log, cuda, arch)

    reads_files = any(map(_FILE_OPTION.match, [*tvm_options, *extra_options]))
    if prelude.is_self_contained(text) and not reads_files:
        packed = cache.get_or_make((_fingerprint(*headers), lean or "", full, *options), run)
    else:
        packed = run()
    log, _, output = packed.partition(b"\0")
    return output, log.decode()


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
    return SyncError(rules.finding("nvrtc", message, location))


def _read_ptxas_error(log: str, ptx: str) -> tuple[str, str]:
    """A message for the first error of a ptxas log, and the line of PTX that it names, if any."""
    match = re.search(r"(?:line (\d+); )?(?:error|fatal) *: (.*)", log)
    what = "ptxas refuses the kernel: " + (match[2] if match else log.strip().partition("\n")[0])
    if not (match and match[1]):
        return what, ""
    instruction = ptx.split("\n")[int(match[1]) - 1].strip()
    return f"{what}, in `{' '.join(instruction.split())}`", instruction
