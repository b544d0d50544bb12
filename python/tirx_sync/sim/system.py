"""The core's machine: memory, queues of launches, and the run that empties them."""

from __future__ import annotations

import bisect
import dataclasses
import numbers
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from .. import diagnostics
from ..diagnostics import Finding, SyncError
from ._native import core, to_finding, unwrap
from .arrays import HostArray
from .program import Program
from .report import Report
from .trace import Timeline

Extent = int | Sequence[int]

MAX_STEPS = 500_000_000
MAX_MEMORY = 8 << 30
_TRAP_OUTPUT = 2000  # Characters of printed text that a trap's finding quotes.


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be in {low}..{high}, got {value}")
    return int(value)


def _three(name: str, extent: Extent) -> list[int]:
    sizes = list(extent) if isinstance(extent, Sequence) else [extent]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} must have 1 to 3 dimensions, got {extent!r}")
    return [check_integer(name, size, 1, 2**31 - 1) for size in (*sizes, 1, 1)[:3]]


@dataclass(frozen=True)
class LaunchShape:
    grid: Extent
    block: Extent
    cluster: Extent | None = None
    smem: int = 0
    cooperative: bool = False
    dependent: bool = False


class System:
    def __init__(
        self,
        gpus: int = 1,
        *,
        seed: int = 0,
        detect: bool = True,
        sm_count: int | None = None,
        resident_ctas: int | None = None,
        max_steps: int = MAX_STEPS,
        max_memory: int = MAX_MEMORY,
    ) -> None:
        self.gpus = check_integer("gpus", gpus, 1, 64)
        self.seed = check_integer("seed", seed, 0, 2**63 - 1)
        self.handle = core().new_machine(
            self.seed,
            self.gpus,
            0 if sm_count is None else check_integer("sm_count", sm_count, 1, 1024),
            0 if resident_ctas is None else check_integer("resident_ctas", resident_ctas, 1, 2**16),
            check_integer("max_steps", max_steps, 1, 2**63 - 1),
            check_integer("max_memory", max_memory, 1, 2**63 - 1),
        )
        weakref.finalize(self, core().free_machine, self.handle)
        self._detect = detect
        if detect:
            core().detect_races(self.handle)
        self._mapped: list[tuple[HostArray, int]] = []  # With its device address, in host order.
        self._freed: list[int] = []
        self._queued = False
        self._steps = 0

    def reseed(self, seed: int) -> None:
        self.seed = seed
        core().reseed(self.handle, seed)

    def map(self, array: HostArray, name: str, gpu: int) -> int:
        """The device address of ``array``. A part of an array that has one shares its buffer."""
        end = array.address + array.nbytes
        index = bisect.bisect_right(self._mapped, array.address, key=lambda item: item[0].address)
        for known, address in reversed(self._mapped[:index]):
            if end <= known.address + known.nbytes and array.read_only >= known.read_only:
                return address + array.address - known.address
        address = self.attach(name, gpu, array.address, array.nbytes, read_only=array.read_only)
        self._mapped.insert(index, (array, address))
        return address

    def attach(
        self,
        name: str,
        gpu: int,
        host: int,
        nbytes: int,
        *,
        read_only: bool = False,
        poisoned: bool = False,
    ) -> int:
        """A new buffer over host memory, which the caller keeps in place until it frees that.

        ``poisoned`` says that the memory holds poison, which nothing has written over.
        """
        return unwrap(core().map_buffer(self.handle, name, gpu, host, nbytes, read_only, poisoned))

    def map_multicast(self, name: str, nbytes: int, replicas: Sequence[int]) -> int:
        return unwrap(core().map_multicast(self.handle, name, nbytes, list(replicas)))

    def allocate(self, name: str, gpu: int, nbytes: int) -> int:
        return unwrap(core().allocate(self.handle, name, gpu, nbytes))

    def free(self, address: int, *, now: bool = False) -> None:
        """Free a buffer once the launches queued so far have run, or ``now``."""
        if self._queued and not now:
            self._freed.append(address)
        else:
            core().free(self.handle, address)

    def host_address(self, address: int, nbytes: int, *, write: bool) -> int:
        return unwrap(core().host_address(self.handle, address, nbytes, write))

    def enqueue(
        self,
        program: Program,
        kernel: str,
        gpu: int,
        shape: LaunchShape,
        args: Sequence[bytes],
    ) -> None:
        extents = _three("grid", shape.grid) + _three("block", shape.block)
        if shape.cluster is not None:
            extents += _three("cluster", shape.cluster)
        smem = check_integer("smem", shape.smem, 0, 2**31 - 1)
        launch = (kernel, gpu, extents, smem, bool(shape.cooperative), list(args))
        unwrap(core().enqueue(self.handle, program.handle, *launch))
        self._queued = True

    def run(self) -> tuple[Report, Finding | None]:
        """Run every queued launch. A fault that stops them is returned, and leads the report."""
        try:
            _, stopped_by = core().synchronize(self.handle)
        finally:
            flagged, printed, steps = core().take_results(self.handle)
            steps, self._steps = steps - self._steps, steps
            self._queued = False
            timeline = self._take_timeline()
            while self._freed:
                self.free(self._freed.pop())
        output = bytes(printed).decode(errors="backslashreplace")
        findings = [to_finding(fields, self.seed) for fields in flagged]
        report = Report(findings, output, steps, timeline)
        if stopped_by is None:
            return report, None
        fault = to_finding(stopped_by, self.seed)
        if fault.rule == "trap" and output:
            message = f"{fault.message}, having printed:\n{output[-_TRAP_OUTPUT:].rstrip()}"
            fault = dataclasses.replace(fault, message=message)
        report.findings.insert(0, fault)
        return report, fault

    def _take_timeline(self) -> Timeline | None:
        if not self._detect:
            return None
        spans, names, dropped = core().take_timeline(self.handle)
        return Timeline(bytes(spans), names, dropped, end=self._steps)

    def synchronize(self, *, strict: bool) -> Report:
        """``run``, then print what the kernels printed, and raise or warn of what was found."""
        report, fault = self.run()
        sys.stdout.write(report.output)
        if fault is not None and not strict:
            diagnostics.report(report.findings[1:], strict=False)
            raise SyncError(fault)
        diagnostics.report(report.findings, strict=strict)
        return report
