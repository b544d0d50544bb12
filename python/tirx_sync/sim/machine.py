"""Several simulated GPUs that run at once, with peer memory and multicast addresses."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import diagnostics, rules
from ..arch import Arch
from .core import arrays, program
from .core.system import MAX_MEMORY, MAX_STEPS, Extent, Launches, LaunchShape, System, check_integer
from .report import Report
from .streams import Stream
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


def _warn_of_queued(system: System) -> None:
    if not system.lock.acquire(blocking=False):  # Python is exiting while a thread runs it.
        return
    try:
        queued = not system.done()
    finally:
        system.lock.release()
    if queued:
        message = "a Machine was dropped with launches queued, which never ran and were not checked"
        finding = rules.finding("unchecked-launch", message, downgraded=True)
        diagnostics.report([finding], strict=False)


class Machine:
    """Simulated GPUs. Each stream runs its launches in order, and concurrently with the others.

    Every GPU can reach every array, which belongs to the GPU that first names it. Several threads
    may share a machine, such as one for each rank.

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
    ignore
        Rules whose findings to drop. A fault that stops the run is raised even so.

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
        ignore: str | Iterable[str] | None = None,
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
            ignore=ignore,
        )
        self._sm_count = None if sm_count is None else int(sm_count)
        self._resident_ctas = None if resident_ctas is None else int(resident_ctas)
        self._named: set[tuple[int, int]] = set()  # Ranges that keep their name in every launch.
        self._on_drop = weakref.finalize(self, _warn_of_queued, self._system)

    @property
    def gpus(self) -> int:
        """How many GPUs it has."""
        return self._system.gpus

    @property
    def arch(self) -> str:
        """The target for which :meth:`launch` compiles."""
        return self._arch

    @property
    def sm_count(self) -> int | None:
        """The SMs per GPU, if they were given."""
        return self._sm_count

    @property
    def resident_ctas(self) -> int | None:
        """How many CTAs a GPU holds at once, if that was given."""
        return self._resident_ctas

    def stream(self, gpu: int = 0) -> Stream:
        """A new stream on a GPU. Only events order it with others, the default stream included."""
        gpu = self._check_gpu(gpu)
        self._system.has_side_streams = True
        return Stream(self, self._system.new_stream(gpu), gpu)

    def default_stream(self, gpu: int = 0) -> Stream:
        """The stream of a GPU's launches that name none."""
        gpu = self._check_gpu(gpu)
        return Stream(self, gpu, gpu)

    def address(self, array: Any, gpu: int = 0, *, name: str = "array") -> int:
        """Place ``array`` on a GPU for good, and return the address at which every GPU reaches it.

        Use it to fill a table of peer pointers. Findings call the array ``name``. A part of an
        array that is already placed keeps its address, and gains the name.
        """
        return self._keep(arrays.view(array, name), name, self._check_gpu(gpu))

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
        addresses = [self._keep(view, name, gpu) for gpu, view in enumerate(views)]
        address = self._system.map_multicast(f"multicast {name}", views[0].nbytes, addresses)
        return Multicast(address, views[0])

    def launch(
        self,
        func: tvm.tirx.PrimFunc | tvm.IRModule,
        *args: Any,
        gpu: int | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Compile ``func``, and run its host code, which queues its kernels.

        An argument is a NumPy array, a CPU tensor, a number, a :class:`Multicast` or a
        :class:`TensorMap`. The kernels go to ``stream``, or else to the default stream of ``gpu``,
        or of GPU 0. One with TVM's attribute for a programmatic dependent launch gets one.
        """
        stream = self._choose_stream(gpu, stream)
        from .host import host_code  # It imports TVM, which launch_ptx does without.

        compiled = host_code.compile_for(func, self._arch)
        if len(args) != len(compiled.names):
            expected = ", ".join(compiled.names)
            raise TypeError(
                f"func takes {len(compiled.names)} arguments ({expected}), got {len(args)}"
            )
        names: list[arrays.Region] = []

        def on_device(value: Any, name: str, dtype: str) -> Any:
            if isinstance(value, TensorMap):
                encoded = self._encode(value, name, stream.gpu, names)
                return ctypes.cast(ctypes.create_string_buffer(encoded), ctypes.c_void_p)
            if isinstance(value, Multicast):
                return host_code.device_tensor(value._like, value.address, name, stream.gpu)
            if arrays.is_array(value):
                view = arrays.view(value, name)
                address = self._lend(view, name, stream.gpu, names)
                return host_code.device_tensor(view, address, name, stream.gpu)
            return host_code.scalar(value, name, dtype)

        with self._system.lock:
            values = list(map(on_device, args, compiled.names, compiled.dtypes))
            compiled.call(stream, names, values)

    def launch_ptx(
        self,
        ptx: program.Source,
        *args: Any,
        grid: Extent,
        block: Extent,
        cluster: Extent | None = None,
        smem: int = 0,
        kernel: str | None = None,
        cooperative: bool = False,
        gpu: int | None = None,
        stream: Stream | None = None,
        dependent: bool = False,
    ) -> None:
        """Queue a PTX kernel. See :func:`run_ptx` and :meth:`launch` for the parameters.

        A ``dependent`` kernel may start while the one before it in its stream still runs, and only
        ``griddepcontrol.wait`` orders their accesses.
        """
        stream = self._choose_stream(gpu, stream)
        loaded = program.load(program.text_of(ptx))
        kernel = loaded.choose(kernel)
        parameters = loaded.parameters(kernel)
        if len(args) != len(parameters):
            types = ", ".join(map(str, parameters))
            raise TypeError(
                f"{kernel} takes {len(parameters)} arguments ({types}), got {len(args)}"
            )
        shape = LaunchShape(grid, block, cluster, smem, cooperative, dependent)
        names: list[arrays.Region] = []
        with self._system.lock:
            packed = [
                self._pack(value, parameter, f"argument {index}", stream.gpu, names)
                for index, (value, parameter) in enumerate(zip(args, parameters, strict=True))
            ]
            stream._enqueue(loaded, kernel, shape, packed, names)

    def synchronize(self) -> Report:
        """Run everything that is queued. Arrays change in place, and only while something runs."""
        return self._finish(None)

    def _finish(self, until: Launches | None) -> Report:
        return self._system.synchronize(until, strict=self._strict)

    def _check_gpu(self, gpu: int) -> int:
        return check_integer("gpu", gpu, 0, self._system.gpus - 1)

    def _choose_stream(self, gpu: int | None, stream: Stream | None) -> Stream:
        if stream is None:
            return self.default_stream(0 if gpu is None else gpu)
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must come from Machine.stream, got {type(stream).__name__}")
        if stream._machine is not self:
            raise ValueError("the stream is of another Machine")
        if gpu is not None and self._check_gpu(gpu) != stream.gpu:
            raise ValueError(f"the stream is on GPU {stream.gpu}, but gpu={gpu}")
        return stream

    def _label(self, name: str, gpu: int) -> str:
        return name if self._system.gpus == 1 else f"GPU {gpu}'s {name}"

    def _keep(self, view: arrays.HostArray, name: str, gpu: int) -> int:
        address = self._system.map(view, self._label(name, gpu), gpu)
        if name != "array":
            self._named.add((address, view.nbytes))
        return address

    def _lend(self, view: arrays.HostArray, name: str, gpu: int, names: list[arrays.Region]) -> int:
        """Place an argument of one launch, and add to ``names`` what that launch calls it."""
        address = self._system.map(view, self._label(name, gpu), gpu, keep=False)
        if (address, view.nbytes) not in self._named:
            label = self._label(name, self._system.gpu_of(address))
            names.append(arrays.Region.of(view, label, address))
        return address

    def _encode(self, value: TensorMap, name: str, gpu: int, names: list[arrays.Region]) -> bytes:
        return value.encode(self._lend(arrays.view(value.array, name), name, gpu, names))

    def _pack(
        self,
        value: Any,
        parameter: program.Parameter,
        name: str,
        gpu: int,
        names: list[arrays.Region],
    ) -> bytes:
        if isinstance(value, TensorMap):
            return parameter.pack(self._encode(value, parameter.name, gpu, names), name)
        if value is None or isinstance(value, Multicast):
            return parameter.pack_pointer(value.address if value else 0, name)
        if not arrays.is_array(value):
            return parameter.pack(value, name)
        view = arrays.view(value, name)
        if not view.contiguous:
            raise ValueError(f"{name} must be contiguous, got the strides {view.strides}")
        return parameter.pack_pointer(self._lend(view, parameter.name, gpu, names), name)
