"""One launch on one simulated GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..arch import Arch
from .core import program
from .core.system import Extent
from .machine import Machine
from .report import Report

if TYPE_CHECKING:
    import tvm


def run(
    func: tvm.tirx.PrimFunc | tvm.IRModule,
    *args: Any,
    arch: str = "sm_100a",
    seed: int = 0,
    strict: bool = True,
    **options: Any,
) -> Report:
    """Compile a kernel to PTX and run it on the CPU, launched by TVM's own host code.

    Parameters
    ----------
    func
        The kernel, or a module whose ``main`` is to run.
    *args
        NumPy arrays or CPU tensors, which change in place, and numbers.
    arch
        The target to compile for.
    seed
        Fixes the order of warps, CTAs and asynchronous work. One seed always gives one run.
    strict
        Whether a hazard of error severity raises. If not, it is a ``SyncWarning``.
    **options
        Those of :class:`Machine`, such as ``ignore``, ``resident_ctas`` and ``max_steps``.

    Raises
    ------
    SyncError
        For a fault that stops the run, such as a deadlock or an access out of bounds, and for an
        instruction that is not modelled. Its ``report`` is that of the run, if one began.

    Examples
    --------
    >>> a, b = np.arange(128, dtype="float32"), np.zeros(128, "float32")
    >>> tirx_sync.sim.run(copy_kernel, a, b).findings
    []
    """
    machine = Machine(1, arch=arch, seed=seed, strict=strict, **options)
    machine.launch(func, *args)
    return machine.synchronize()


def run_ptx(
    ptx: program.Source,
    *args: Any,
    grid: Extent,
    block: Extent,
    cluster: Extent | None = None,
    smem: int = 0,
    kernel: str | None = None,
    cooperative: bool = False,
    arch: str | None = None,
    seed: int = 0,
    strict: bool = True,
    **options: Any,
) -> Report:
    """Run a PTX kernel from any compiler on the CPU.

    Parameters
    ----------
    ptx
        The text of a module, or the ``Path`` of its file.
    *args
        One for each parameter. A contiguous array is a pointer and ``None`` a null one, also in a
        struct of 8 bytes. A number is converted to the parameter's type. ``bytes`` fill a struct.
    grid, block, cluster
        One to three extents each. ``grid`` counts CTAs. ``cluster`` defaults to the kernel's own.
    smem
        Bytes of dynamic shared memory.
    kernel
        The entry, if there are several: its symbol, or its name in C++, such as ``"fill<4>"``.
    cooperative
        Whether to refuse a grid that cannot be resident, as a cooperative launch does.
    arch
        A GPU on which the PTX must be able to run. Its own ``.target`` decides what is simulated.
    seed, strict, **options
        As for :func:`run`.

    Examples
    --------
    >>> out = np.zeros(64, "uint32")
    >>> tirx_sync.sim.run_ptx(ptx, out, 64, grid=2, block=32).findings
    []
    """
    ptx = program.text_of(ptx)
    if arch is not None:
        gpu, target = Arch.parse(arch), program.target_of(ptx)
        if target and not Arch(gpu.sm, "a").includes(target):
            raise ValueError(f"PTX for {target} cannot run on arch={arch!r}; leave arch out")
    machine = Machine(1, seed=seed, strict=strict, **options)
    machine.launch_ptx(
        ptx,
        *args,
        grid=grid,
        block=block,
        cluster=cluster,
        smem=smem,
        kernel=kernel,
        cooperative=cooperative,
    )
    return machine.synchronize()
