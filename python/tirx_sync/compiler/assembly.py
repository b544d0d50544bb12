"""Make ``tvm.compile`` assemble for the target that it was given, and pass on what ptxas says.

TVM's callback that compiles CUDA gets no target: it asks ``Target.current()``, and then the
host's GPU. TVM calls it wherever a driver is installed.
"""

from __future__ import annotations

import contextvars
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import tvm
import tvm_ffi
from tvm.support import nvcc

from ..arch import OLDEST_SM, Arch
from ..diagnostics import Finding, SyncError, report
from ..toolchain import gpu
from . import cuda_source, options, wheels

if TYPE_CHECKING:
    from .device_module import DeviceModule

_Codegen = Callable[[tvm.IRModule, tvm.target.Target], tvm.runtime.Module]


@dataclass
class _Outcome:
    """What the callback leaves for its caller. On the way through C++, an error loses its type."""

    cuda: str = ""
    log: str | None = None  # TVM discards the log of what it compiles itself.
    error: SyncError | None = None


_outcome: contextvars.ContextVar[_Outcome] = contextvars.ContextVar("tirx_sync.assembly")
_assembled: set[Arch] = set()


def install() -> None:
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", _callback, override=True)
    tvm_ffi.register_error("CUDAError", CUDAError)
    build = vars(importlib.import_module("tvm.tirx.build"))
    stock = build["codegen_build"]

    def codegen_build(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
        return _build(stock, mod, target) if target.kind.name == "cuda" else stock(mod, target)

    build["codegen_build"] = codegen_build


def _build(stock: _Codegen, mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    with cuda_source.switch_lock:
        if cuda_source.wants_source_only():
            cuda_source.record(mod, target)
            return stock(mod, target)
        if not tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True):  # No driver.
            return stock(mod, target)
        if not _archs(arch := Arch.parse(str(target.attrs["arch"]), any_chip=True)):
            with cuda_source.source_only():
                return stock(mod, target)
        token = _outcome.set(outcome := _Outcome())
        try:
            with target:
                built = stock(mod, target)
        except Exception:
            if outcome.error is None:
                raise
        finally:
            _outcome.reset(token)
    from ..toolchain import nvidia
    from .device_module import DeviceModule

    device = DeviceModule(mod, target)
    if outcome.error is not None:
        nvidia.compile_cubin(device.marked_cuda(), str(arch))  # It fails with the user's line.
        raise outcome.error
    if options.current().check != "off" and outcome.cuda:
        report(_advice(device, outcome, arch), strict=False)
    return built


def _advice(device: DeviceModule, outcome: _Outcome, arch: Arch) -> list[Finding]:
    """What ptxas said. Where TVM compiled the kernel, NVRTC compiles it again for the log."""
    from ..toolchain import nvidia

    if outcome.log is not None:
        return device.findings(outcome.cuda, outcome.log)
    try:
        flags = wheels.system_options(outcome.cuda)
        _, log = nvidia.compile_cubin(outcome.cuda, str(arch), *flags)
    except (RuntimeError, SyncError):  # nvcc takes more than NVRTC does, such as host headers.
        return []
    return device.findings(outcome.cuda, log, flags)


def _callback(cuda: str) -> bytes | bytearray:
    if (outcome := _outcome.get(None)) is None:  # TVM is loading a module that was kept as source.
        return _compile(cuda, _Outcome())
    cuda_source.switch_lock.release()  # TVM has read the switch, and threads may compile at once.
    try:
        return _compile(cuda, outcome)
    finally:
        cuda_source.switch_lock.acquire()


def _archs(target: Arch) -> list[Arch]:
    """What to assemble for: the target, and each later GPU here that could not load its cubin.

    Later chips keep the features of a target without a suffix, but not its machine code.
    """
    archs = [target] if target.sm >= OLDEST_SM else []
    if not target.suffix:
        later = (each.arch.sm for each in gpu.visible() if each.arch.sm // 10 > target.sm // 10)
        archs += map(Arch, dict.fromkeys(later))
    return archs


def _compile(cuda: str, outcome: _Outcome) -> bytes | bytearray:
    """The binary for a GPU. TVM would take the headers of any toolkit, even one for CUDA 12."""
    from ..toolchain import nvidia

    target = Arch.parse("sm_" + nvcc.get_target_compute_version().replace(".", ""), any_chip=True)
    archs = _archs(target) or [target]
    _assembled.add(archs[-1])
    outcome.cuda = cuda
    if wheels.uses_nvrtc() and not wheels.uses_nvshmem(cuda):  # TVM alone links NVSHMEM.
        try:
            results = {str(arch): nvidia.compile_cubin(cuda, str(arch)) for arch in archs}
        except (RuntimeError, SyncError) as error:
            # A toolkit may have what the wheels lack, such as cuRAND's headers.
            missing = isinstance(error, RuntimeError) or "open source file" in str(error)
            if not (missing and wheels.toolkit()):
                outcome.error = error if isinstance(error, SyncError) else None
                raise
        else:
            outcome.log = results[str(target)][1] if str(target) in results else ""
            cubins = {arch: cubin for arch, (cubin, _) in results.items()}
            return nvidia.bundle(cubins) if len(cubins) > 1 else cubins[str(archs[0])]
    with tvm.target.Target({"kind": "cuda", "arch": str(archs[-1])}):
        return nvcc.tvm_callback_cuda_compile(cuda)


class CUDAError(RuntimeError):
    """An error of the driver, as TVM reports it. For code of another chip, it names both."""

    def __str__(self) -> str:
        message = super().__str__()
        if "CUDA_ERROR_NO_BINARY_FOR_GPU" not in message or "\n  fix: " in message:
            return message
        unfit = [
            (device, [str(arch) for arch in _assembled if not device.arch.includes(arch)])
            for device in gpu.visible()
        ]
        if unfit:
            device, targets = max(unfit, key=lambda entry: len(entry[1]))
            message += (
                f": the kernel was compiled for {' or '.join(sorted(targets)) or 'another chip'}, "
                f"and cannot run on {device}\n"
                f'  fix: compile for Target({{"kind": "cuda", "arch": "{device.arch}"}})'
            )
        return message
