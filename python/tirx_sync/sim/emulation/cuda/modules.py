"""Loaded modules, their kernels and their variables."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from .... import rules
from ....arch import Arch
from ....diagnostics import SyncError
from ...core.program import KernelNeeds, Program, target_of
from .errors import CudaError
from .images import Code

Parse = Callable[[str], Program]

_SYSTEM_SCOPE = re.compile(rb"\.sys\b|\.volatile\.(?!shared)")
_FUNCTION = re.compile(rb"\.entry\s+([\w$]+)|\.func\b")


class Module:
    """An image on a GPU of ``arch``. Its PTX is parsed when something first needs it."""

    def __init__(self, codes: list[Code], arch: Arch, parse: Parse = Program) -> None:
        self.arch = arch
        self.handles: dict[str, int] = {}  # Of the kernels that have been asked for.
        self._signalling: set[bytes | None] = set()  # Kernels. None stands for any other function.
        self._codes = codes
        self._parse = parse

    @functools.cached_property
    def has_ptx(self) -> bool:
        return any(code.is_ptx for code in self._codes)

    @property
    def kernels(self) -> list[str]:
        if self.has_ptx:
            return self.program.kernels
        return list(dict.fromkeys(name for code in self._codes for name in code.kernels))

    def program_for(self, kernel: str) -> Program:
        return self.program

    def may_signal_cpu(self, kernel: str) -> bool:
        """Whether a kernel of `program` has accesses that the CPU may race with."""
        return not self._signalling.isdisjoint((None, kernel.encode()))

    @functools.cached_property
    def program(self) -> Program:
        """The PTX of the code that the GPU would choose."""
        targets = [
            (code.target or target_of(code.text.decode(errors="replace")) or self.arch, code)
            for code in self._codes
        ]
        usable = [
            (target, code)
            for target, code in targets
            if self.arch.includes(target) and (code.is_ptx or target.sm // 10 == self.arch.sm // 10)
        ]
        if not usable:
            built = ", ".join(sorted({str(target) for target, _ in targets})) or "no target"
            message = f"a kernel for {built} cannot run on the simulated {self.arch}"
            fix = "Give --arch the GPU that the program is built for."
            finding = rules.finding("invalid-launch", message, fix=fix)
            raise CudaError("NoKernelImageForDevice", message, finding)
        target, code = max(
            usable, key=lambda each: (each[0].sm, " fa".find(each[0].suffix), each[1].is_ptx)
        )
        if not code.is_ptx:
            virtual = str(target).replace("sm", "compute")
            raise _refusal(
                f"the binary has machine code for {target} and no PTX for it, and only PTX is "
                "simulated",
                f"Build with -arch={target}, or add code={virtual} to -gencode, and without -rdc.",
            )
        if code.compressed:
            raise _refusal("the binary's PTX is compressed", "Build it with nvcc --no-compress.")
        parts = _FUNCTION.split(code.text)
        bodies = zip(parts[1::2], parts[2::2], strict=True)
        self._signalling = {name for name, body in bodies if _SYSTEM_SCOPE.search(body)}
        program = self._parse(code.text.decode(errors="backslashreplace"))
        program.run_on(self.arch)
        return program


@dataclass(eq=False)
class Kernel:
    """A kernel, with the attributes that the program has set. ``dynamic_shared`` is a limit."""

    module: Module
    name: str
    dynamic_shared: int | None = None
    large_clusters: bool = False
    cluster: list[int] = field(default_factory=lambda: [0, 0, 0])
    hints: dict[int, int] = field(default_factory=dict)

    @functools.cached_property
    def needs(self) -> KernelNeeds:
        """Machine code cannot be launched, but a program may ask what fits beside it."""
        return self.module.program.needs(self.name) if self.module.has_ptx else KernelNeeds()


def _refusal(message: str, fix: str) -> SyncError:
    return SyncError(rules.finding("unsupported", message, fix=fix))
