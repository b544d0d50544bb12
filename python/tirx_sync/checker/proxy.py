"""The rule that ordinary stores to shared memory are fenced before an asynchronous read."""

from __future__ import annotations

from .outline.model import Kernel, Kind, Op
from .outline.values import Place, Value, unknown
from .paths import Arrival, follow
from .rule import RELEASES, Fault, Pending, hidden, is_closed, named, rule
from .witness import spans

_READERS = (Kind.MMA, Kind.TMEM_COPY, Kind.WGMMA, Kind.ASYNC_COPY)
_SIGNALS = frozenset({*RELEASES, Kind.WARP_BARRIER})


@rule("proxy-fence")
def missing_proxy_fence(kernel: Kernel) -> list[Fault]:
    stores = _Stores(kernel)
    if stores.reads and not hidden(kernel, "proxy.async"):
        kinds = {Kind.STORE, Kind.PROXY_FENCE, *_SIGNALS, *_READERS}
        follow(kernel, kinds, stores.step, start=stores.start)
    return stores.faults


def _shared_sources(op: Op) -> list[Place]:
    if op.kind is Kind.ASYNC_COPY and "bulk" not in op.modifiers:
        return []
    places = [op.place(name) or _packed(op.operand(name)) for name in ("source", "source_b")]
    return [place for place in places if place and place.buffer.space == "shared"]


def _packed(descriptor: Value | None) -> Place | None:
    """Somewhere in the buffer whose address went into a descriptor that was built by hand."""
    buffers = (
        [leaf.key for leaf in descriptor.leaves if leaf.role == "buffer"] if descriptor else []
    )
    return Place(buffers[0], unknown()) if len(buffers) == 1 else None


class _Stores:
    """Follows each store that is not yet fenced.

    It is ``signalled`` once its threads have synchronized in some way, and ``ordered`` once the
    whole CTA has passed a barrier.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.faults: list[Fault] = []
        self._kernel = kernel
        shared = any("global" not in op.modifiers for op in kernel.ops(Kind.STORE))
        readers = kernel.ops(*_READERS) if shared else []
        self.reads = {op: places for op in readers if (places := _shared_sources(op))}
        self._fences = [op for op in kernel.ops(Kind.PROXY_FENCE) if "global" not in op.modifiers]

    def start(self, op: Op) -> Pending | None:
        if op.kind is Kind.STORE and "global" not in op.modifiers:
            return Pending(op, op.threads)
        return None

    def step(self, store: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind is Kind.PROXY_FENCE and op in self._fences:
            # After a barrier, the reading side may fence for the writers.
            return None if store.stage else store.without(op.threads)
        if op.kind in _SIGNALS and op.threads & store.threads and store.stage != "ordered":
            if not store.stage and self._follows_every_read(op):
                return None
            return store.at("ordered" if op.threads == op.alive and is_closed(op) else "signalled")
        if arrival.is_end:
            reader = next((read for read in self.reads if self._may_follow(store, read)), None)
        elif op in self.reads and not arrival.trail.looped and self._follows(store, op):
            reader = op
        else:
            return store
        if reader and (when := arrival.condition(store.op, reader)) is not None:
            message = f"reads shared memory with no fence.proxy.async after {named(store.op)}"
            self.faults.append(Fault(reader, f"{reader.kind.value} {message}{when}"))
        return None

    def _follows_every_read(self, signal: Op) -> bool:
        """Whether all threads run ``signal`` once, after the last read, which it cannot order."""
        return (
            signal.threads == signal.alive
            and signal in self._kernel.body
            and all(read.order < signal.order for read in self.reads)
        )

    def _overlaps(self, store: Op, reader: Op) -> list[tuple[Place, bool | None]]:
        """Each operand of ``reader`` beside the store, and whether they surely overlap."""
        written = store.place("address")
        return [
            (read, spans(written.offset, read.offset, store.threads))
            for read in self.reads[reader]
            if written
            and read.buffer.root == written.buffer.root
            and (read.buffer is written.buffer or written.buffer.row_major)
        ]

    def _follows(self, store: Pending, reader: Op) -> bool:
        """Whether ``reader`` surely comes after the store and reads what it wrote."""
        if store.stage != "ordered" and not reader.threads & store.threads:
            return False
        return any(overlap for _, overlap in self._overlaps(store.op, reader))

    def _may_follow(self, store: Pending, reader: Op) -> bool:
        """Whether a store that is never fenced is what fills an operand of ``reader``."""
        in_another_role = not reader.threads & store.op.threads
        own_fences = (fence for fence in self._fences if fence.threads & reader.threads)
        if in_another_role and any(fence.order < reader.order for fence in own_fences):
            return False
        if not (store.stage if in_another_role else reader.order > store.op.order):
            return False
        written = store.op.place("address")
        return any(
            written
            and read.buffer is written.buffer
            and (overlap or (overlap is None and not read.buffer.is_pool))
            and not self._has_another_source(read)
            for read, overlap in self._overlaps(store.op, reader)
        )

    def _has_another_source(self, read: Place) -> bool:
        """Memory that a copy may fill can be put to other use once it has been read."""
        for copy in self._kernel.ops(Kind.ASYNC_COPY):
            place = copy.place("address")
            if "address" in copy.readers and (place is None or place.buffer is read.buffer):
                return True
        return False
