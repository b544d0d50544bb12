"""From a kernel to CUDA, PTX, a cubin and SASS, with no GPU and no system toolkit."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, TypeVar

import tvm

from . import rules
from .arch import Arch, UnknownArchError
from .compiler import cuda_source, options
from .compiler.device_module import DeviceModule
from .diagnostics import Finding, SyncError
from .toolchain import advice, nvidia

_Output = TypeVar("_Output")


@dataclass(frozen=True)
class Resources:
    """What a kernel occupies, as ptxas and its launch give it.

    Attributes
    ----------
    registers
        Registers per thread.
    shared_bytes
        Static shared memory per CTA.
    dynamic_shared_bytes
        Dynamic shared memory per CTA. ``None`` if it depends on the kernel's arguments.
    spill_store_bytes, spill_load_bytes
        Bytes that the kernel's spill instructions store and load.
    stack_bytes
        Local memory per thread: spills, and arrays that could not stay in registers.
    """

    registers: int
    shared_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    dynamic_shared_bytes: int | None = 0

    def __str__(self) -> str:
        dynamic = (
            "a variable number of"
            if self.dynamic_shared_bytes is None
            else self.dynamic_shared_bytes
        )
        return (
            f"{self.registers} registers, {self.shared_bytes} bytes of static shared memory, "
            f"{dynamic} bytes of dynamic shared memory, "
            f"{self.stack_bytes} bytes of stack, {self.spill_store_bytes} bytes of spill stores, "
            f"{self.spill_load_bytes} bytes of spill loads"
        )


class Emitted:
    """Every stage of a compiled kernel, each made on first use. See :func:`emit`."""

    def __init__(self, func: tvm.tirx.PrimFunc | tvm.IRModule, arch: str) -> None:
        if not isinstance(func, tvm.tirx.PrimFunc | tvm.IRModule):
            raise TypeError(f"func must be a PrimFunc or an IRModule, got {type(func).__name__}")
        try:
            self.arch = str(Arch.parse(arch))
        except UnknownArchError as error:
            raise SyncError(rules.finding("nvrtc", str(error))) from None
        self._func = func
        self._options = options.current()._asdict()
        self._pass_context = tvm.transform.PassContext.current()

    def _build(self, *, line_info: bool) -> str:
        with self._pass_context, options.options(**self._options):
            return cuda_source.build(self._func, self.arch, line_info=line_info)[1]

    def _compile(self, compiler: Callable[[str, str], _Output]) -> _Output:
        cuda = self.cuda
        with contextlib.suppress(SyncError):
            return compiler(cuda, self.arch)
        return compiler(self._build(line_info=True), self.arch)  # It fails with the user's line.

    @cached_property
    def _generated(self) -> tuple[str, DeviceModule | None]:
        with cuda_source.recording() as recorded:  # It stays empty if the plugin is not loaded.
            cuda = self._build(line_info=False)
        return cuda, DeviceModule(*recorded[0]) if recorded else None

    @property
    def cuda(self) -> str:
        """The CUDA source that ``tvm.compile`` generates."""
        return self._generated[0]

    @cached_property
    def ptx(self) -> str:
        """The PTX that NVRTC makes of it. ptxas has not yet seen this."""
        return self._compile(nvidia.compile_ptx)

    @cached_property
    def _assembled(self) -> tuple[bytes, str]:
        return self._compile(nvidia.compile_cubin)

    @property
    def cubin(self) -> bytes:
        """The binary that TVM would load on a GPU."""
        return self._assembled[0]

    @cached_property
    def sass(self) -> str:
        """The cubin's disassembly."""
        return nvidia.disassemble(self.cubin)

    @cached_property
    def resources_by_kernel(self) -> dict[str, Resources]:
        """The resources of each kernel, by its name in the CUDA source."""
        reports = self._assembled[1].split("Compiling entry function '")[1:]
        by_name, device = {text.partition("'")[0]: text for text in reports}, self._generated[1]
        return {
            name: _read_resources(text, device.dynamic_shared_bytes(name) if device else None)
            for name, text in by_name.items()
        }

    @property
    def resources(self) -> Resources:
        """The kernel's resources. With several kernels, the largest of each figure."""
        figures = zip(*map(astuple, self.resources_by_kernel.values()), strict=True)
        largest: list[Any] = [None if None in each else max(each) for each in figures]
        return Resources(*largest)

    @cached_property
    def findings(self) -> list[Finding]:
        """ptxas's advice, as warnings, such as ``wgmma-serialized`` and ``register-spill``."""
        (cuda, device), log = self._generated, self._assembled[1]
        if device is None:
            return [each.finding for each in advice.read(log, cuda, self.arch, lambda: cuda)]
        return device.findings(cuda, log)


def _read_resources(report: str, dynamic_shared_bytes: int | None) -> Resources:
    def figure(unit: str) -> int:
        match = re.search(rf"(\d+) {unit}", report)
        return int(match[1]) if match else 0  # ptxas leaves out some figures that are zero.

    return Resources(
        registers=figure("registers"),
        shared_bytes=figure("bytes smem"),
        spill_store_bytes=figure("bytes spill stores"),
        spill_load_bytes=figure("bytes spill loads"),
        stack_bytes=figure("bytes stack frame"),
        dynamic_shared_bytes=dynamic_shared_bytes,
    )


def emit(func: tvm.tirx.PrimFunc | tvm.IRModule, arch: str) -> Emitted:
    """Compile a kernel for any GPU, on any machine.

    The stages are those of ``tvm.compile(func, tir_pipeline="tirx")``, under the options that
    are in force at this call.

    Parameters
    ----------
    func
        The kernel, or a module of kernels.
    arch
        The target, such as ``"sm_90a"`` or ``"sm_100a"``.

    Returns
    -------
    Emitted
        Its ``cuda``, ``ptx``, ``cubin``, ``sass``, ``resources`` and ``findings`` are each made
        on first use. One that cannot be made raises ``SyncError`` with the compiler's first error.

    Examples
    --------
    >>> code = tirx_sync.emit(kernel, "sm_100a")
    >>> "tcgen05.alloc" in code.ptx
    True
    >>> code.resources.spill_store_bytes
    0
    """
    return Emitted(func, arch)
