"""Several simulated GPUs that run at once, with peer memory and multicast addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..arch import Arch
from . import arrays, program
from .report import Report
from .system import MAX_MEMORY, MAX_STEPS, Extent, LaunchShape, System, check_integer
from .tensor_map import TensorMap

if TYPE_CHECKING:
    import tvm


@dataclass(frozen=True)
class Multicast:
    """One address for the same array on every GPU. See :meth:`Machine.multicast`.

    Pass the object where a kernel takes a buffer, or ``address`` where it takes an integer.
    """

    address: int
    _like: arrays.HostArray = field(repr=False, compare=False)


class Machine:
    """Simulated GPUs. Each runs its launches in order, and concurrently with the others.

    Every GPU can reach every array, which belongs to the GPU that first names it.

    Parameters
    ----------
    gpus
        How many, up to 64.
    arch
        The target for which :meth:`launch` compiles.
    seed
        Fixes the order of warps, CTAs, GPUs and asynchronous work.
    strict
        Whether a hazard of error severity raises ``SyncError``. If not, it is a ``SyncWarning``.
        A fault that stops the run raises either way.
    detect
        Whether to look for races, and to record the timeline for :meth:`Report.save_trace`.
    sm_count
        SMs per GPU. By default 132 for sm_90 and 148 for sm_100.
    resident_ctas
        How many CTAs a GPU holds at once. By default as many as its SMs would.
    max_steps
        The most warp instructions in one :meth:`synchronize`.
    max_memory
        The most bytes for the simulator's own buffers and resident CTAs.

    Examples
    --------
    >>> machine = sim.Machine(gpus=4)
    >>> parts = [np.full(128, rank, "float32") for rank in range(4)]
    >>> sums = np.zeros((4, 128), "float32")
    >>> every_part = machine.multicast(parts)
    >>> for rank in range(4):
    ...     machine.launch(reduce_kernel, every_part, sums[rank], gpu=rank)
    >>> machine.synchronize().findings
    []
    """

    def __init__(
        self,
        gpus: int = 1,
        *,
        arch: str = "sm_100a",
        seed: int = 0,
        strict: bool = True,
        detect: bool = True,
        sm_count: int | None = None,
        resident_ctas: int | None = None,
        max_steps: int = MAX_STEPS,
        max_memory: int = MAX_MEMORY,
    ) -> None:
        self._arch = str(Arch.parse(arch))
        self._strict = strict
        self._system = System(
            gpus,
            seed=seed,
            detect=detect,
            sm_count=sm_count,
            resident_ctas=resident_ctas,
            max_steps=max_steps,
            max_memory=max_memory,
        )

    @property
    def gpus(self) -> int:
        """How many GPUs it has."""
        return self._system.gpus

    @property
    def arch(self) -> str:
        """The target for which :meth:`launch` compiles."""
        return self._arch

    def address(self, array: Any, gpu: int = 0, *, name: str = "array") -> int:
        """Place ``array`` on a GPU, and return the address at which every GPU reaches it.

        Use it to fill a table of peer pointers. Findings call the array ``name``.
        """
        return self._map(arrays.view(array, name), name, self._check_gpu(gpu))

    def multicast(self, replicas: Sequence[Any], *, name: str = "array") -> Multicast:
        """Place ``replicas[i]`` on GPU ``i``, and bind one multicast address to them all."""
        views = [arrays.view(replica, name) for replica in replicas]
        if len(views) != self._system.gpus:
            raise ValueError(
                f"expected {self._system.gpus} replicas, one per GPU, got {len(views)}"
            )
        if len(forms := {(view.dtype, view.shape, view.strides) for view in views}) > 1:
            raise ValueError(f"replicas must be alike in dtype, shape and strides, got {forms}")
        if len({view.address for view in views}) < len(views):
            raise ValueError("each replica must be an array of its own")
        addresses = [self._map(view, name, gpu) for gpu, view in enumerate(views)]
        address = self._system.map_multicast(f"multicast {name}", views[0].nbytes, addresses)
        return Multicast(address, views[0])

    def launch(self, func: tvm.tirx.PrimFunc | tvm.IRModule, *args: Any, gpu: int = 0) -> None:
        """Compile ``func``, and run its host code, which queues its kernels on a GPU.

        An argument is a NumPy array, a CPU tensor, a number, a :class:`Multicast` or a
        :class:`TensorMap`.
        """
        from . import host_code  # Imports TVM, which launch_ptx does without.

        gpu = self._check_gpu(gpu)
        compiled = host_code.compile_for(func, self._arch)
        if len(args) != len(compiled.names):
            names = ", ".join(compiled.names)
            raise TypeError(
                f"func takes {len(compiled.names)} arguments ({names}), got {len(args)}"
            )

        def on_device(value: Any, name: str) -> Any:
            if isinstance(value, TensorMap):
                encoded = value.encode(self.address(value.array, gpu, name=name))
                return ctypes.cast(ctypes.create_string_buffer(encoded), ctypes.c_void_p)
            if isinstance(value, Multicast):
                return host_code.device_tensor(value._like, value.address, name, gpu)
            if arrays.is_array(value):
                view = arrays.view(value, name)
                return host_code.device_tensor(view, self._map(view, name, gpu), name, gpu)
            return host_code.scalar(value, name)

        compiled.call(self._system, gpu, list(map(on_device, args, compiled.names)))

    def launch_ptx(
        self,
        ptx: str | bytes,
        *args: Any,
        grid: Extent,
        block: Extent,
        cluster: Extent | None = None,
        smem: int = 0,
        kernel: str | None = None,
        cooperative: bool = False,
        gpu: int = 0,
    ) -> None:
        """Queue a PTX kernel on a GPU. See :func:`run_ptx` for the parameters."""
        if not isinstance(ptx, str | bytes):
            raise TypeError(f"ptx must be text, got {type(ptx).__name__}")
        gpu = self._check_gpu(gpu)
        loaded = program.load(ptx)
        kernel = loaded.choose(kernel)
        parameters = loaded.parameters(kernel)
        if len(args) != len(parameters):
            types = ", ".join(map(str, parameters))
            raise TypeError(
                f"{kernel} takes {len(parameters)} arguments ({types}), got {len(args)}"
            )
        packed = [
            self._pack(value, parameter, f"argument {index}", gpu)
            for index, (value, parameter) in enumerate(zip(args, parameters, strict=True))
        ]
        shape = LaunchShape(grid, block, cluster, smem, cooperative)
        self._system.enqueue(loaded, kernel, gpu, shape, packed)

    def synchronize(self) -> Report:
        """Run everything that is queued. Arrays change in place, and only during this call."""
        return self._system.synchronize(strict=self._strict)

    def _check_gpu(self, gpu: int) -> int:
        return check_integer("gpu", gpu, 0, self._system.gpus - 1)

    def _map(self, view: arrays.HostArray, name: str, gpu: int) -> int:
        label = name if self._system.gpus == 1 else f"GPU {gpu}'s {name}"
        return self._system.map(view, label, gpu)

    def _pack(self, value: Any, parameter: program.Parameter, name: str, gpu: int) -> bytes:
        if isinstance(value, TensorMap):
            value = value.encode(self.address(value.array, gpu, name=name))
        if not (value is None or isinstance(value, Multicast) or arrays.is_array(value)):
            return parameter.pack(value, name)
        if parameter.size != 8 or parameter.type == "f64":
            raise TypeError(f"{name} is a {parameter}, which cannot hold a pointer")
        if value is None or isinstance(value, Multicast):
            return parameter.pack(value.address if value else 0, name)
        view = arrays.view(value, name)
        if not view.contiguous:
            raise ValueError(f"{name} must be contiguous, got the strides {view.strides}")
        return parameter.pack(self._map(view, name, gpu), name)
