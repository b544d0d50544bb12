"""A CUDA C++ program: built with nvcc as a shared library, whose ``main`` then runs here."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ....arch import Arch
from ....diagnostics import SyncError
from ....toolchain import nvidia
from ...core.native import entry_point
from ...core.program import Program
from ..device import Runtime
from . import elf
from .cpp_lines import HostLines, Sources
from .errors import CudaError
from .libraries import Client
from .native_threads import NativeThreads
from .session import Session
from .signatures import Function

_CHOOSES_TARGET = re.compile(r"--?(arch|gpu-architecture|gencode|generate-code)\b")
_LINKS_CUDA = re.compile(r"-l(cuda|cudart|cudart_static)")  # Their functions are the stand-in's.
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cufft": "cuFFT",
    "curand": "cuRAND",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cutensor": "cuTENSOR",
    "nccl": "NCCL",
    "npp": "NPP",
    "nvjpeg": "nvJPEG",
    "nvshmem": "NVSHMEM",
}
_LIBRARY = f"({'|'.join(_LIBRARIES)})"
_libc = ctypes.CDLL(None)


class Refusal(Exception):
    """The program cannot be run."""


def build(source: str, flags: Sequence[str], arch: Arch) -> bytearray:
    """The program as a shared library, with PTX and line tables, that links to no CUDA library."""
    _refuse_libraries(flags, f"-l{_LIBRARY}")
    if re.search(r"(^| )--?(rdc|relocatable-device-code)[= ]true|(^| )-dc\b", " ".join(flags)):
        raise Refusal("-rdc=true is not emulated: the binary that it links has no PTX")
    given = " ".join(
        [*flags, *(os.environ.get(f"NVCC_{at}PEND_FLAGS", "") for at in ("PRE", "AP"))]
    )
    # -arch would compile it all twice, for the chip and for its successors.
    virtual = str(arch).replace("sm", "compute")
    own = f"-gencode=arch={virtual},code=[{arch},{virtual}]"
    target = [] if any(map(_CHOOSES_TARGET.match, given.split())) else [own]
    kept = [
        re.sub(r"^(-arch=|--gpu-architecture=|)native$", rf"\g<1>{arch}", flag)
        for flag in flags
        if not _LINKS_CUDA.fullmatch(flag)
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "program.so")
        command = [str(nvidia.find_nvcc()), os.path.abspath(source), *target, *kept]
        command += ["-lineinfo", "--no-compress", "-cudart=none", "-shared", "-o", str(library)]
        # With -Bsymbolic the program calls its own functions, and none of Python's process.
        command += ["-Xcompiler=-fPIC,-g1", "-Xlinker=-Bsymbolic"]
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        sys.stderr.write(result.stdout)
        if result.returncode:
            # The device functions of cuRAND are all in their header, and run like any other code.
            missing = re.findall(r"error: (?!curand_kernel)(\S+): No such file", result.stdout)
            _refuse_libraries(missing, _LIBRARY)
            raise Refusal(f"nvcc cannot build {source}")
        image = bytearray(library.read_bytes())
    _refuse_libraries(elf.imports(image), _LIBRARY + "[A-Za-z_]*[A-Z_]")
    return image


def _refuse_libraries(names: Sequence[str], pattern: str) -> None:
    for name in names:
        if match := re.match(pattern, name):
            raise Refusal(
                f"{_LIBRARIES[match[1]]} is not emulated, and the program needs it for {name}: "
                "its kernels come as machine code, and only PTX is simulated"
            )


class _Process(Client):
    """The program's CUDA and its ``exit``. C's own would destroy the simulator's objects too."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._destructors: list[tuple[int, int]] = []

    def address_of(self, symbol: str) -> int | None:
        if symbol == "exit":
            return entry_point(lambda words: self.exit(words[0] & 0xFF))
        if symbol == "__cxa_atexit":
            return entry_point(self._at_exit)
        return super().address_of(symbol)

    def refused(self, served: Function, error: CudaError) -> int:
        """C code may drop a status, so a launch or a copy that a GPU refuses is an error."""
        if error.finding is None:
            return super().refused(served, error)
        self.session.runtime.report(error.finding)
        return error.status

    def exit(self, status: int) -> NoReturn:
        while self._destructors:
            function, argument = self._destructors.pop()
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
        with contextlib.suppress(SyncError):  # The sink has it.
            self.session.host_memory.report_touches()
            self.session.runtime.finish()
        cxx = ctypes.CDLL("libstdc++.so.6")
        cxx._ZNSo5flushEv(ctypes.byref(ctypes.c_char.in_dll(cxx, "_ZSt4cout")))  # std::cout.flush()
        _libc.fflush(None)
        os._exit(status)

    def _at_exit(self, words: Any) -> int:
        self._destructors.append((words[0], words[1]))
        return 0


class _CStdout(io.TextIOBase):
    """What kernels print goes through C's buffer, to keep its place in the program's output."""

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        _libc.fwrite(data, 1, len(data), ctypes.c_void_p.in_dll(_libc, "stdout"))
        return len(text)

    def flush(self) -> None:
        _libc.fflush(None)


def run(runtime: Runtime, image: bytearray, argv: Sequence[str]) -> NoReturn:
    """Call ``main``, and end the process as C does."""
    session, sources = Session.of(runtime), Sources(argv[0])
    session.parse = lambda ptx: Program(sources.relocate(ptx), "cuda")
    lines = HostLines(sources)
    session.locate, session.host_memory.locate = lines.of_caller, lines.of_instruction
    runtime.system.on_stuck = NativeThreads(runtime).await_launch
    sys.stdout = _CStdout()
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGSEGV):  # Python and TVM handle these.
        signal.signal(number, signal.SIG_DFL)
    process = _Process(session)
    try:
        library, lines.path = process.load(image)
        main = library.main
    except (OSError, AttributeError) as error:
        raise Refusal(f"{argv[0]} cannot be linked: {str(error).partition(': ')[2]}") from None
    arguments = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv))
    process.exit(main(len(argv), arguments, ctypes.c_void_p.in_dll(_libc, "environ")) & 0xFF)


def main(runtime: Runtime, flags: str, *argv: str) -> NoReturn:
    try:
        run(runtime, build(argv[0], shlex.split(flags), runtime.arch), argv)
    except (Refusal, RuntimeError) as error:
        print(f"tirx-sync: {error}", file=sys.stderr, flush=True)
        os._exit(2)
