"""``tirx-sync doctor``: what is installed, and whether it works."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import subprocess
from collections.abc import Callable

from ..toolchain import gpu, nvidia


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
        "nvdisasm": _nvdisasm,
        "toolchain": _toolchain,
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


def _toolchain() -> str:
    cubin, _ = nvidia.compile_cubin("__global__ void probe() { __syncthreads(); }", "sm_100a")
    nvidia.disassemble(cubin)
    return "compiles and disassembles for sm_100a"


def _gpus() -> str:
    devices = [f"{device}{' with multicast' * device.multicast}" for device in gpu.visible()]
    if not devices:
        return "none; emit, check and the simulator need none"
    import tvm

    if not tvm.cuda(0).exist:
        raise RuntimeError(f"TVM cannot use {devices[0]}; it needs a driver for CUDA 13")
    return ", ".join(devices)


def _torch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "not installed; only kernels that take torch tensors need it"
