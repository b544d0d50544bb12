"""A ring of stages between a producer and a consumer, in a CTA, a cluster or a CTA pair."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

from tvm.script import tirx as T

from ..compiler import operands, swizzles, tracing
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import barrier as fences
from ..intrinsics import mbarrier as waits
from ..intrinsics.group import GroupLike
from . import _args, _threads, _tiles
from ._build import emit, register, when
from ._turns import Turns
from .mbarriers import MBarriers, Scope

Producer = Literal["tma", "cp.async", "threads", "tcgen05"]
Consumer = Literal["threads", "wgmma", "threads+wgmma", "tcgen05"]
Multicast = bool | Literal["x", "y"]

_PRODUCERS: tuple[Producer, ...] = ("tma", "cp.async", "threads", "tcgen05")
_CONSUMERS: tuple[Consumer, ...] = ("threads", "wgmma", "threads+wgmma", "tcgen05")
_NONE = -1
_TENSOR_COPY_ALIGNMENT, _BULK_COPY_ALIGNMENT = 128, 16  # In shared memory.


@T.meta_class
class Cursor:
    """A role's place in a ring: a stage, and the parity that it waits for there."""

    def __init__(self, stages: int, stage: Expr, phase: Expr) -> None:
        self._stages = stages
        self._stage, self._phase = register("int32", stage), register("int32", phase)
        self.stage, self.phase = self._stage[0], self._phase[0]

    def advance(self) -> None:
        last = T.EQ(self.stage, self._stages - 1)
        T.buffer_store(self._phase, T.Select(last, self.phase ^ 1, self.phase), [0])
        T.buffer_store(self._stage, T.Select(last, 0, self.stage + 1), [0])


@T.meta_class
class Pipeline:
    """A ring of stages, which a producer fills and a consumer uses, each in order.

    It owns the barriers, the stage and the phase, and emits the fences that its two kinds need.
    The stages' memory is the kernel's. Make it ahead of the roles, and then call :meth:`init`.
    Arrivals across CTAs are relaxed, behind a fence on shared memory alone, so they order only
    the stages.

    Parameters
    ----------
    stages
        How many stages.
    producer
        What fills a stage: ``"tma"`` for tensor and bulk copies, ``"cp.async"``, the stores of
        ordinary ``"threads"``, or ``"tcgen05"`` instructions.
    consumer
        What reads it: ordinary ``"threads"``, ``"wgmma"``, both as ``"threads+wgmma"``, or
        ``"tcgen05"`` instructions.
    producers, consumers
        The threads of each CTA that make that role's calls: a number, ``"thread"``, ``"warp"`` or
        all the groups of a ``NamedBarrier``. A multiple of 32 means whole warps. TMA and tcgen05
        default to one.
    lag
        How many stages wgmma may still be reading after :meth:`release`. By default 1, if there
        are two stages or more.
    in_flight
        The most stages that may be filling at once, by default all. Fewer leave the memory's
        queues short for the kernel's other loads. It is not for a pair.
    cluster
        How many CTAs multicast to each other, or their shape as ``(x, y)``. The producer is TMA.
    cta_group
        2 for a CTA pair. Only its even CTA takes a ``"tcgen05"`` role, and acts for both.
    memory
        Where the stages are: ``"shared"``, or ``"tensor"``, which a tcgen05 producer implies.
    pool
        TVM's ``SMEMPool``, for 16 bytes a stage. By default, static shared memory.

    Examples
    --------
    >>> ring = Pipeline(4, producer="tma", consumer="threads", consumers=128)
    >>> ring.init()
    >>> if tid == 128:
    ...     for row in range(rows):
    ...         with ring.produce() as stage:
    ...             ring.copy(tiles[stage, :], A[row, :])
    ... elif tid < 128:
    ...     for row in range(rows):
    ...         with ring.consume() as stage:
    ...             total += tiles[stage, tid]
    """

    @_args.checked
    def __init__(
        self,
        stages: int,
        *,
        producer: Producer,
        consumer: Consumer,
        producers: int | GroupLike | None = None,
        consumers: int | GroupLike | None = None,
        lag: int | None = None,
        in_flight: int | None = None,
        cluster: int | tuple[int, int] = 1,
        cta_group: Literal[1, 2] = 1,
        memory: Literal["shared", "tensor"] | None = None,
        pool: Any = None,
    ) -> None:
        self.stages = _args.static("stages", stages, range(1, 1 << 12))
        self._producer = operands.choice("producer", producer, _PRODUCERS)
        self._consumer = operands.choice("consumer", consumer, _CONSUMERS)
        self._shape = _cluster_shape(cluster)
        self._multicast = math.prod(self._shape)
        self._pair = _args.static("cta_group", cta_group, (1, 2)) == 2
        memory = memory or ("tensor" if producer == "tcgen05" else "shared")
        self._tensor = operands.choice("memory", memory, ("shared", "tensor")) == "tensor"
        self._wgmma = consumer.endswith("wgmma")
        self._threads_read_copies = producer == "tma" and consumer.startswith("threads")
        self._check_kinds()
        self._producers = self._thread_count("producers", producers, producer)
        self._consumers = self._thread_count("consumers", consumers, consumer)
        lags = range(self.stages if self._wgmma else 1)
        self._lag = min(1, lags[-1]) if lag is None else _args.static("lag", lag, lags)
        depths = range(self.stages if self._pair else 1, self.stages + 1)
        depth = self.stages if in_flight is None else _args.static("in_flight", in_flight, depths)

        filling = self._arrivals(producer, self._producers)
        freeing = self._arrivals(consumer, self._consumers) * self._multicast
        self.full = MBarriers(stages, count=filling, scope=self._scope(consumer), pool=pool)
        self.empty = MBarriers(stages, count=freeing, scope=self._scope(producer), pool=pool)
        self._head, self._tail = Cursor(stages, 0, 1), Cursor(stages, 0, 0)
        self._landing = Cursor(stages, stages - depth, 1) if depth < stages else None
        self._bytes = register("int32", 0)
        self._lagging = [register("int32", _NONE) for _ in range(self._lag)]  # Oldest first.
        self._lane = T.Bind(_threads.lane())
        self._ctas = 2 if self._pair else self._multicast
        rank = T.Bind(_threads.cluster_rank()) if self._ctas > 1 else 0
        self._rank, self._first_rank = rank % self._ctas, rank - rank % self._ctas
        self._filling = Turns("Pipeline", "acquire", "commit")
        self._using = Turns("Pipeline", "wait", "release")
        self._multicasts: list[tuple[tracing.Place, Multicast]] = []  # Since the last commit.
        self._initialized = False

    @_args.checked
    def init(self, *others: Pipeline | MBarriers) -> None:
        """Initialize this pipeline and ``others``, behind one barrier.

        Every thread of the CTA calls it: of the cluster, if any of them spans CTAs.
        """
        batches: list[MBarriers] = []
        for each in self, *others:
            if not isinstance(each, Pipeline):
                batches.append(each)
                continue
            if each._initialized:
                raise BrokenRule("the pipeline is already initialized", "mbarrier-reinit")
            each._initialized = True
            batches += each.full, each.empty
        MBarriers.init(*batches)

    @contextlib.contextmanager
    def produce(self) -> Iterator[Expr]:
        """``with ring.produce() as stage`` lies between :meth:`acquire` and :meth:`commit`."""
        yield self.acquire()
        self.commit()

    @contextlib.contextmanager
    def consume(self) -> Iterator[Expr]:
        """``with ring.consume() as stage`` lies between :meth:`wait` and :meth:`release`."""
        yield self.wait()
        self.release()

    @_args.checked
    def acquire(self) -> Expr:
        """Wait until the next stage is free, and return its index."""
        self._check_initialized()
        self._filling.take()
        self._await(self.empty, self._head, remote=self._ctas > 1)
        if self._landing:
            self._await(self.full, self._landing, remote=False)
            self._landing.advance()
        if self._threads_read_copies and self._ctas == 1:  # One thread fences for every reader.
            emit(T.ptx.fence.proxy_async("shared::cta"))
        self._enter_tensor_memory()
        T.buffer_store(self._bytes, 0, [0])
        return T.Bind(self._head.stage)

    @_args.checked
    def copy(self, dst: Any, src: Any, *, multicast: Multicast = False, **options: Any) -> None:
        """Start a TMA copy of the slice ``src`` to ``dst``, in the acquired stage.

        The tensor map takes its swizzle from ``dst``'s buffer, and reads zeros beyond the edges of
        ``src``'s. ``options`` go to ``Tx.copy_async``. With ``multicast``, every CTA of the
        cluster, or of its line along ``"x"`` or ``"y"``, names the same whole tile. Each then
        fetches some of the rows for all.
        """
        to, source, mask = self._share(dst, src, multicast, _TENSOR_COPY_ALIGNMENT)
        if mask is not None:
            options["cta_mask"] = mask
        _tiles.tma(to, source, mbar=self._filled(), cta_group=1 + self._pair, **options)

    @_args.checked
    def bulk_copy(self, dst: Any, src: Any, *, multicast: Multicast = False, **hint: Any) -> None:
        """As :meth:`copy`, for contiguous slices of any length, with no tensor map and no edges.

        ``hint`` is a ``cache_hint`` or a ``cache_policy``.
        """
        to, source, mask = self._share(dst, src, multicast, _BULK_COPY_ALIGNMENT)
        if not (to.is_contiguous() and source.is_contiguous()):
            raise BrokenRule("dst and src must be contiguous, with no swizzle", fix="use copy()")
        if self._pair:
            raise BrokenRule("a bulk copy cannot signal the pair's other CTA", fix="use copy()")
        ends = to.ptr, source.ptr, to.nbytes, self._filled()
        if mask is None:
            emit(T.ptx.cp_async_bulk_g2s_cta(*ends, **hint))
        else:
            emit(T.ptx.cp_async_bulk_g2s_cluster(*ends, multicast=True, cta_mask=mask, **hint))

    @_args.checked
    def expect(self, nbytes: Expr) -> Expr:
        """Count ``nbytes`` that a copy of your own brings to this CTA, and return its mbarrier."""
        self._count(_args.index("nbytes", nbytes, range(2**20), "mbarrier-count"), "expect")
        return self._filled()

    @_args.checked
    def commit(self) -> None:
        """Hand the acquired stage to the consumer, who sees it once it is complete."""
        self._filling.give()
        full = self.full[self._head.stage]
        if self._producer == "tma":  # The phase lacks this arrival, so bytes may land before it.
            self._keep_in_step(full)
            full.expect(self._bytes[0], sem="relaxed" if self._pair else "release")
        elif self._producer == "cp.async":
            emit(T.ptx.cp_async.mbarrier.arrive.noinc(full.ptr))
        elif self._producer == "tcgen05":
            self._commit_tensor_work(full, self._consumer)
        else:
            if self._tensor:
                emit(T.ptx.tcgen05.wait.st(), T.ptx.tcgen05.fence.before_thread_sync())
            elif self._consumer != "threads":
                emit(T.ptx.fence.proxy_async("shared::cta"))
            self._arrive(full, self._producers)
        self._head.advance()
        if self._ctas > 1 or self._consumer == "tcgen05":
            self._filling.owe("tail", "a CTA can exit before its consumers' arrivals land")

    @_args.checked
    def tail(self) -> None:
        """In the producer, wait until every stage is released.

        It is needed in a cluster, in a pair and under a tcgen05 consumer, where a release could
        otherwise reach a CTA that has exited.
        """
        self._check_initialized()
        self._filling.settle("tail")
        cursor = Cursor(self.stages, self._head.stage, self._head.phase)
        # In a loop of nothing but waits, sim.verify would search each thread's failed attempts.
        with T.serial(self.stages, unroll=self._producers > 1):
            self._await(self.empty, cursor, remote=self._ctas > 1)
            cursor.advance()

    @_args.checked
    def wait(self) -> Expr:
        """Wait until the next stage is full, and return its index. wgmma may start at once."""
        self._check_initialized()
        self._using.take()
        self._await(self.full, self._tail, remote=self._pair)
        self._enter_tensor_memory()
        if self._producer == "cp.async" and self._consumer != "threads":
            emit(T.ptx.fence.proxy_async("shared::cta"))  # The producer never saw them complete.
        if self._wgmma:
            emit(T.ptx.wgmma.fence())
        return T.Bind(self._tail.stage)

    @_args.checked
    def release(self) -> None:
        """Give the stage back to the producer, who gets it once the MMAs have read it.

        Under wgmma it commits a group, and waits for the one that is ``lag`` stages behind.
        """
        self._using.give()
        if self._wgmma:
            emit(T.ptx.wgmma.commit_group(), T.ptx.wgmma.wait_group(self._lag))
        if self._lag:
            self._retire(self._tail.stage)
            self._using.owe("drain", "the last stage is never released")
        else:
            self._free(self._tail.stage)
        self._tail.advance()

    @_args.checked
    def drain(self, *accumulators: Any) -> None:
        """Wait for every wgmma, and free its stage. ``accumulators`` may then be read."""
        if not self._wgmma:
            raise BrokenRule(f"it is for wgmma, and the consumer is {self._consumer!r}")
        self._using.settle("drain")
        emit(T.ptx.wgmma.wait_group(0), *map(T.ptx.wgmma.noop_barrier, accumulators))
        for _ in range(self._lag):
            self._retire(_NONE)

    def _check_kinds(self) -> None:
        kinds = self._producer, self._consumer
        if self._tensor and not {*kinds} <= {"threads", "tcgen05"}:
            problem = "only threads and tcgen05 reach tensor memory"
        elif self._producer == "tcgen05" and not self._tensor:
            problem = "tcgen05 fills only tensor memory"
        elif self._multicast > 1 and (self._producer != "tma" or self._pair):
            problem = "cluster= needs the producer 'tma' and cta_group=1"
        elif self._pair and ("tcgen05" not in kinds or self._producer == "cp.async"):
            problem = "a pair needs a 'tcgen05' role, and cp.async cannot signal its other CTA"
        else:
            return
        raise BrokenRule(f"{problem}, got producer={kinds[0]!r} and consumer={kinds[1]!r}")

    def _thread_count(self, name: str, group: Any, kind: str) -> int:
        if group is None and kind not in ("tma", "tcgen05"):
            raise BrokenRule(f"{name}= must say how many threads take the {kind!r} role")
        if isinstance(group, str):
            group = 32 if operands.choice(name, group, ("thread", "warp")) == "warp" else 1
        elif isinstance(group, tuple):
            group = _threads.Group(group).size() * getattr(group, "groups", 1)
        unit = 128 if kind.endswith("wgmma") else 32 if self._tensor and kind == "threads" else 1
        return _args.static(name, 1 if group is None else group, range(unit, 1025, unit))

    def _arrivals(self, kind: str, threads: int) -> int:
        """What a role adds to a phase. Each warp of ordinary threads or of wgmma arrives once."""
        if kind == "tcgen05":
            return threads
        by_warp = kind not in ("tma", "cp.async") and threads % 32 == 0
        return (threads // 32 if by_warp else threads) * (1 + self._pair)

    def _scope(self, waiter: str) -> Scope:
        if self._pair and waiter == "tcgen05":
            return "pair"
        return "cluster" if self._pair or self._multicast > 1 else "cta"

    def _check_initialized(self) -> None:
        if not self._initialized:
            raise BrokenRule("init() must come first, ahead of the roles", "mbarrier-uninitialized")

    def _await(self, barriers: MBarriers, cursor: Cursor, *, remote: bool) -> None:
        barrier = barriers[cursor.stage]._local()
        if not remote:
            emit(T.ptx.mbarrier.wait(barrier, cursor.phase))
            return
        # A wait that acquires at cluster scope would also invalidate L1.
        emit(waits.wait_relaxed(barrier, cursor.phase))
        if not self._tensor:
            emit(fences.acquire_shared())

    def _enter_tensor_memory(self) -> None:
        if self._tensor:
            emit(T.ptx.tcgen05.fence.after_thread_sync())

    def _filled(self) -> Expr:
        return self.full[self._head.stage].ptr

    def _count(self, nbytes: Expr, call: str) -> None:
        if self._producer != "tma":
            raise BrokenRule(f"it needs the producer 'tma', and this one is {self._producer!r}")
        self._filling.within(call)
        T.buffer_store(self._bytes, self._bytes[0] + nbytes, [0])

    def _share(
        self, dst: Any, src: Any, multicast: Any, alignment: int
    ) -> tuple[_tiles.Tile, _tiles.Tile, Expr]:
        """Count a tile's bytes, and return this CTA's part of its copy, and who receives that."""
        to, source = _tiles.matching(dst, "shared", src, "global")
        self._count(to.nbytes, "copy")
        x, y = self._shape
        lines = {False: (1, 1), True: (x * y, 1), "x": (x, 1), "y": (y, x)}
        count, stride = lines[operands.choice("multicast", multicast, lines)]
        if count == 1:
            return to, source, None
        self._multicasts.append((tracing.place(), multicast))
        unit = count * (8 if swizzles.mode(to.buffer) and len(to.shape) == 2 else 1)
        if not to.shape or to.shape[0] % unit:
            raise BrokenRule(f"{count} CTAs share a multiple of {unit} rows, got {to.shape}")
        if to.nbytes % (count * alignment):
            raise BrokenRule(
                f"each of {count} CTAs must fetch a multiple of {alignment} bytes, "
                f"and the tile has {to.nbytes}"
            )
        mine = self._rank // stride % count
        first = self._first_rank + self._rank - mine * stride
        mask = T.shift_left(sum(1 << i * stride for i in range(count)), first)
        return to.part(0, mine, count), source.part(0, mine, count), mask

    def _keep_in_step(self, full: MBarriers) -> None:
        """Count one byte in each CTA that may have got none of this stage from this one.

        Its consumers release to this CTA too. They must not start a lap before this producer has
        seen the last one end, or their arrivals could count toward it.
        """
        sure = {line for place, line in self._multicasts if place == tracing.place()}
        self._multicasts.clear()
        x, y = self._shape
        for dx, dy in itertools.product(range(x), range(y)):
            reached = True in sure or (not dy and "x" in sure) or (not dx and "y" in sure)
            if (dx or dy) and not reached:
                peer = (self._rank + dx) % x + (self._rank // x + dy) % y * x
                emit(T.ptx.mbarrier.complete_tx(full.ptr, 1, remote=self._first_rank + peer))
                T.buffer_store(self._bytes, self._bytes[0] + 1, [0])

    def _retire(self, newest: Expr) -> None:
        """Free the oldest stage that wgmma was reading, if any, and queue ``newest``."""
        queue = [slot[0] for slot in self._lagging]
        with when(T.NE(queue[0], _NONE)):
            self._free(queue[0])
        for slot, stage in zip(self._lagging, [*queue[1:], newest], strict=True):
            T.buffer_store(slot, stage, [0])

    def _free(self, stage: Expr) -> None:
        empty = self.empty[stage]
        if self._consumer == "tcgen05":
            return self._commit_tensor_work(empty, self._producer)
        if self._tensor:
            emit(T.ptx.tcgen05.wait.ld(), T.ptx.tcgen05.fence.before_thread_sync())
        elif self._threads_read_copies and self._ctas > 1:  # A producer can fence only its own CTA.
            emit(T.ptx.fence.proxy_async("shared::cta"))
        return self._arrive(empty, self._consumers, converged=self._consumer == "wgmma")

    def _arrive(self, barrier: MBarriers, threads: int, *, converged: bool = False) -> None:
        """Publish these threads' accesses to the stage, in every CTA that waits for them."""
        by_warp = threads % 32 == 0
        if by_warp and not converged:
            emit(T.cuda.warp_sync())
        with when(self._lane < self._multicast if by_warp else True):
            if self._ctas == 1:
                return barrier.arrive()
            if not self._tensor:  # A releasing arrival on another CTA is a device-wide fence.
                emit(fences.release_shared())
            if barrier._scope == "pair":
                return barrier.arrive(sem="relaxed")
            for peer in [self._lane] if by_warp else range(self._multicast):
                barrier.arrive(rank=self._first_rank + peer, sem="relaxed")
        return None

    def _commit_tensor_work(self, barrier: MBarriers, waiter: str) -> None:
        alone = self._ctas == 1 or (self._pair and waiter == "tcgen05")
        mask = 0 if alone else T.shift_left((1 << self._ctas) - 1, self._first_rank)
        emit(T.ptx.tcgen05.commit(barrier._local(), cta_group=1 + self._pair, cta_mask=mask))


def _cluster_shape(cluster: Any) -> tuple[int, int]:
    given = tuple(cluster) if isinstance(cluster, tuple | list) else (cluster, 1)
    shape = [_args.static("cluster", length, range(1, 17)) for length in given]
    if len(shape) != 2 or math.prod(shape) > 16:
        raise BrokenRule(f"cluster must be a number or (x, y), of at most 16 CTAs, got {cluster}")
    return shape[0], shape[1]
