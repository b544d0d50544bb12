"""``tirx-sync doctor``: what is installed, and whether it works."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..toolchain import cache, gpu, nvidia

# Of the types that TVM uses, these need the newest headers.
_PROBE = """
#include <cuda_fp8.h>
__global__ void probe(__nv_fp8_e8m0* scale, float* x) { *x = float(*scale); __syncthreads(); }
"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("doctor", help="show versions, the toolchain and the GPUs")
    parser.set_defaults(run=run)


def run(_args: argparse.Namespace) -> int:
    """Print one line for each part. Return 1 if one that the package needs is broken."""
    probes: dict[str, Callable[[], object]] = {
        "tirx-sync": lambda: importlib.metadata.version("tirx-sync"),
        "Python": platform.python_version,
        "TVM": _tvm,
        "plugin": _plugin,
        "NVRTC": lambda: "{1}.{2}".format(*nvidia.load_nvrtc().nvrtcVersion()),
        "headers": lambda: ", ".join(map(str, nvidia.find_headers())),
        "toolkit": _toolkit,
        "nvdisasm": _nvdisasm,
        "toolchain": _toolchain,
        "cache": _cache,
        "GPUs": _gpus,
        "torch": _torch,
    }
    failed = False
    for name, probe in probes.items():
        try:
            result = probe()
        except Exception as error:  # A broken part must not hide the state of the others.
            result, failed = f"FAILED: {error}", True
        print(f"{name:<10} {result}", flush=True)
    return int(failed)


def _tvm() -> str:
    import tvm
    import tvm_ffi

    return f"{tvm.__version__} (tvm-ffi {tvm_ffi.__version__})"


def _plugin() -> str:
    from tvm.script import tirx as T

    if not hasattr(T.ptx, "semaphore"):
        raise RuntimeError(
            "`import tvm` did not load it; it needs TVM 0.27, and TIRX_SYNC_AUTOLOAD must not be 0"
        )
    return "loaded by `import tvm`"


def _nvdisasm() -> str:
    path = nvidia.find_nvdisasm()
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
    return f"{banner.partition('release ')[2].partition(',')[0]} at {path}"


def _toolkit() -> str:
    from ..compiler import wheels

    if (root := wheels.toolkit()) is None:
        return "none that TVM can use; the wheels suffice"
    headers = (*root.glob("include/cuda*.h"), *root.glob("targets/*/include/cuda*.h"))
    texts = (h.read_text("latin-1") for h in headers if h.stem in ("cuda", "cuda_runtime_api"))
    found = re.search(r"#define +CUDA(?:RT)?_VERSION +(\d+)0(\d)\d", "".join(texts))
    name = f"CUDA {found[1]}.{found[2]} at {root}" if found else f"of no known version at {root}"
    if not wheels.uses_nvrtc():
        if found and int(found[1]) < 13:
            raise RuntimeError(f"{name} is older than 13; unset TVM_CUDA_COMPILE_MODE")
        return f"{name}; TVM_CUDA_COMPILE_MODE has tvm.compile use its nvcc"
    if any(folder.is_relative_to(root) for folder in nvidia.find_headers()):
        return name
    return f"{name}; used only for a kernel that needs headers which the wheels lack"


def _toolchain() -> str:
    # A source that reads the clock is never taken from the cache.
    cubin, _ = nvidia.compile_cubin(_PROBE + "static_assert(sizeof __TIME__);", "sm_100a")
    nvidia.disassemble(cubin)
    return "compiles and disassembles for sm_100a"


def _cache() -> str:
    if (folder := cache.folder()) is None:
        return "off"
    try:
        os.unlink(cache.unfinished_file(folder))
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror}), so new kernels are not kept"
    return f"{folder}, up to {cache.limit() / 2**20:g} MiB"


def _gpus() -> str:
    devices = [f"{device}{' with multicast' * device.multicast}" for device in gpu.visible()]
    if not devices:
        return "none; emit, check and the simulator need none"
    import tvm

    if not tvm.cuda(0).exist:
        raise RuntimeError(f"TVM cannot use {devices[0]}; it needs a driver for CUDA 13")
    return ", ".join(devices)


def _torch() -> str:
    if (spec := importlib.util.find_spec("torch")) is None or spec.origin is None:
        return "not installed; only kernels that take torch tensors need it"
    version = importlib.metadata.version("torch")
    facts = Path(spec.origin).with_name("version.py").read_text()  # Importing torch is slow.
    cuda = re.search(r"^cuda\b.*= *['\"]((\d+)\.\d+)", facts, re.MULTILINE)
    if cuda and int(cuda[2]) < 13:
        problem = f"{version} is built for CUDA {cuda[1]}; on a GPU it must be built for CUDA 13"
        if gpu.visible():
            raise RuntimeError(problem)
        return problem
    return f"{version}, built for {f'CUDA {cuda[1]}' if cuda else 'the CPU'}"
