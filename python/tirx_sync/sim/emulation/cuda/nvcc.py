"""Builds a CUDA C++ program as a shared library that can run on the simulated GPUs."""

from __future__ import annotations

import codecs
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ....arch import Arch
from ....toolchain import cache, nvidia
from . import elf

_CHOOSES_TARGET = re.compile(r"--?(arch|gpu-architecture|gencode|generate-code)\b")
# The build has its own output, and CUDA's functions are the stand-in's.
_OVERRIDDEN = re.compile(r"-l(cuda|cudart|cudart_static)|(-o|--output-file|--?cudart)=.*")
_OVERRIDDEN_WITH_VALUE = {"-o", "--output-file", "-cudart", "--cudart"}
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
# The options that give the build files which the preprocessor does not list.
_LINKS_FILES = re.compile(
    r"\.(a|o|so|cubin|ptx|fatbin)\b|(^|[ ,=])(@|-L|-l(?!(m|dl|rt|pthread|gomp|ineinfo)\b))"
    r"|--library|-optf|--options-file|-Xlinker|--linker-options|-ccbin|--compiler-bindir"
)
_LIBRARY_FLAGS = (
    *("--no-compress", "-cudart=none", "-shared"),
    "-Xcompiler=-fPIC,-fvisibility=default",
    "-Xcompiler=-gdwarf-4,-g1",  # With version 5, addr2line 2.40 may name the wrong file.
    "-Xlinker=-Bsymbolic",  # The program calls its own functions, and none of Python's process.
)
# The host code calls src/bindings/ffi/cpu_hooks.cc for each access. The compiler's driver does not
# see -fsanitize, and so does not link the sanitizer's own library.
_INSTRUMENTATION = (
    *("-Xpreprocessor", "-fsanitize=thread", "-U__SANITIZE_THREAD__", "-Wno-tsan", "-fno-lto"),
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
    *(f"-fno-builtin-mem{name}" for name in ("cpy", "move", "set", "cmp")),
    "-U_FORTIFY_SOURCE",
)
# g++ would expand the copies of std::copy and its like in place, where no hook sees them.
_PRELUDE = """
#if defined(__cplusplus) && !defined(__CUDACC__)
extern "C" void* __tsan_memmove(void*, const void*, __SIZE_TYPE__) throw();
extern "C" void* __tsan_memset(void*, int, __SIZE_TYPE__) throw();
#define __builtin_memmove __tsan_memmove
#define __builtin_memset __tsan_memset
#endif
"""


class Refusal(Exception):
    """The program cannot be run."""


def build(source: str, flags: Sequence[str], arch: Arch) -> bytearray:
    """The library has PTX and line tables, and links to none of CUDA's. It is cached."""
    _refuse_libraries(flags, f"-l{_LIBRARY}")
    if re.search(r"(^| )--?(rdc|relocatable-device-code)[= ]true|(^| )-dc\b", " ".join(flags)):
        raise Refusal("-rdc=true is not emulated: the binary that it links has no PTX")
    nvcc = nvidia.find_nvcc()
    kept = [
        re.sub(r"^(-arch=|--gpu-architecture=|)native$", rf"\g<1>{arch}", flag)
        for before, flag in zip(["", *flags], flags, strict=False)
        if not _OVERRIDDEN.fullmatch(flag) and _OVERRIDDEN_WITH_VALUE.isdisjoint((before, flag))
    ]
    given = " ".join([*kept, *(os.environ.get(f"NVCC_{at}PEND_FLAGS", "") for at in ("PRE", "AP"))])
    # -arch would compile it all twice, for the chip and for its successors.
    virtual = str(arch).replace("sm", "compute")
    own = f"-gencode=arch={virtual},code=[{arch},{virtual}]"
    target = [] if any(map(_CHOOSES_TARGET.match, given.split())) else [own]
    lines = [] if {"-G", "--device-debug"} & {*given.split()} else ["-lineinfo"]
    command = [str(nvcc), os.path.abspath(source), *target, *kept, *lines]
    if not _LINKS_FILES.search(given) and (inputs := _inputs(command)):
        tools = [nvcc.resolve(), Path(shutil.which("g++") or "")]
        settings = [*command, given, os.getcwd(), os.environ.get("NVCC_CCBIN", "")]
        ours = [*_LIBRARY_FLAGS, *_INSTRUMENTATION, _PRELUDE]
        key = cache.fingerprint([*tools, *inputs]), *settings, *ours
        packed = cache.get_or_make(key, lambda: _compile(command))
    else:
        packed = _compile(command)
    log, _, image = packed.partition(b"\0")
    sys.stderr.write(log.decode(errors="replace"))
    _refuse_libraries(elf.imports(library := bytearray(image)), _LIBRARY + "[A-Za-z_]*[A-Z_]")
    return library


def _inputs(command: Sequence[str]) -> list[Path]:
    """The sources and headers that a command reads, or none if they are not known."""
    result = subprocess.run([*command, "-M"], capture_output=True)
    rules = re.sub(r"(?m)^(?!\s).*?\.o :|\\$", "", os.fsdecode(result.stdout))
    paths = [Path(name.replace("\\ ", " ")) for name in re.findall(r"(?:\\ |\S)+", rules)]
    return paths if not result.returncode and all(map(Path.is_file, paths)) else []


def _compile(command: Sequence[str]) -> bytes:
    """What nvcc has printed, a zero, and the library."""
    with tempfile.TemporaryDirectory() as folder:
        library, prelude = Path(folder, "program.so"), Path(folder, "prelude.h")
        prelude.write_text(_PRELUDE)
        host = ",".join([*_INSTRUMENTATION, "-include", str(prelude)])
        result = subprocess.run(
            [*command, *_LIBRARY_FLAGS, f"-Xcompiler={host}", "-o", library],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if not result.returncode and library.is_file():
            return result.stdout.replace(b"\0", b"") + b"\0" + library.read_bytes()
    source = command[1]
    if Path(source).read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Refusal(f"{source} is in UTF-16, which nvcc cannot read; save it as UTF-8")
    sys.stderr.write(log := result.stdout.decode(errors="replace"))
    # The device functions of cuRAND are all in their header, and run like any other code.
    _refuse_libraries(re.findall(r"error: (?!curand_kernel)(\S+): No such file", log), _LIBRARY)
    raise Refusal(f"nvcc cannot build {source}")


def _refuse_libraries(names: Sequence[str], pattern: str) -> None:
    for name in names:
        if match := re.match(pattern, name):
            raise Refusal(
                f"{_LIBRARIES[match[1]]} is not emulated, and the program needs it for {name}: "
                "its kernels come as machine code, and only PTX is simulated"
            )
