"""Device memory whose bytes a client owns, such as torch's storages."""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import rules
from ....diagnostics import Finding, Location, SyncError
from ...core.host_work import Access, Origin, Pointer
from ...core.native import core
from ...core.system import Launches, System
from ...findings.wording import Fact
from .allocator import Freed, Pool

if TYPE_CHECKING:
    from .graph import Graph
    from .stream import Stream

_RECLAIM_AFTER_BYTES = 64 << 20
_LARGEST_TABLE = 1 << 20  # Bytes of a kernel's argument that are searched for pointers.
_POISON = 0xFF
_LIBRARIES = ("torch.", "tvm.", "tvm_ffi.", "tirx_sync.sim.", "contextlib.")


@functools.cache
def _is_library(module: str | None) -> bool:
    return f"{module}.".startswith(_LIBRARIES)


def user_location() -> Location | None:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not _is_library(frame.f_globals.get("__name__")):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def _line(where: Location | None) -> str:
    return f"{os.path.basename(where.file)}:{where.line}" if where else "exit"


class Block:
    """A client's bytes on a GPU. It gets a device address when something first needs one.

    Attributes
    ----------
    poisoned
        Whether it may hold bytes that nothing has written.
    stream, pool, graph
        The stream for which it was allocated, the pool to which it returns, and the graph whose
        capture made it.
    users
        The other streams that ``record_stream`` has named.
    reused
        The freed memory that the allocator has given it. Its first use empties the list.
    earlier_graphs, spoiled_by
        The graphs that have used its memory before, in a pool that they share, and the replay of
        one that has overwritten its values since.
    freed_at
        The user's line, once the program has dropped it.
    owner
        Once it is dropped, what keeps its bytes alive for the work that was already queued.
    """

    def __init__(
        self, memory: Memory, gpu: int, host: int, nbytes: int, name: Callable[[], str]
    ) -> None:
        self.gpu, self.host, self.nbytes, self.name = gpu, host, nbytes, name
        self.poisoned = False
        self.stream: Stream | None = None
        self.pool: Pool | None = None
        self.graph: Callable[[], Graph | None] = lambda: None
        self.users: set[Stream] = set()
        self.reused: list[Freed] = []
        self.earlier_graphs: Collection[Callable[[], Graph | None]] = ()
        self.spoiled_by: Origin | None = None
        self.freed_at = ""
        self.owner: Any = None
        self.device_address = 0  # Until something needs one.
        self._memory = memory
        self._maps_poison = False

    def __del__(self) -> None:
        if self.device_address:
            self._memory.dead_addresses.append(self.device_address)

    def address(self) -> int:
        return self.device_address or self._memory.attach(self)

    @property
    def is_freed(self) -> bool:
        """Whether new work may no longer use it. A graph keeps what its capture allocated."""
        return bool(self.freed_at) and (self.graph() is None or self.owner is None)

    def poison(self) -> None:
        core().fill_with_poison(self.host, self.nbytes)
        self.poisoned = self._maps_poison = True

    def spoil(self, origin: Origin) -> None:
        if self.host:
            ctypes.memset(self.host, _POISON, self.nbytes)
            self.spoiled_by = origin

    def view(self, dtype: type[np.integer]) -> np.ndarray:
        data = memoryview((ctypes.c_char * self.nbytes).from_address(self.host))
        return np.frombuffer(data, dtype, self.nbytes // np.dtype(dtype).itemsize)

    def release(self) -> None:
        """Give up the host memory. Without an ``owner``, the client has freed it already."""
        if self._maps_poison and self.owner is not None:
            core().unmap_poison(self.host, self.nbytes)
        self.host, self.poisoned, self.owner = 0, False, None


class Memory:
    """The blocks, from their allocation until no queued work can use them."""

    def __init__(self, system: System) -> None:
        self._system = system
        # Finalizers append dropped blocks, and the addresses of deleted ones, without the lock.
        self.dropped: deque[Block] = deque()
        self.dead_addresses: deque[int] = deque()
        # Each dropped block, with the queued work that may still use it.
        self._pending_release: deque[tuple[Block, Launches]] = deque()
        self._pending_bytes = 0
        self._addresses: list[int] = []  # Sorted.
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self._before_first_use: weakref.WeakSet[Block] = weakref.WeakSet()  # Those with an address.

    def allocate(
        self, stream: Stream, host: int, nbytes: int, name: Callable[[], str], *, cached: bool
    ) -> Block:
        """A block for work on ``stream``. A ``cached`` one reuses freed memory, and is reused."""
        block = Block(self, stream.device.index, host, nbytes, name)
        with self._system.lock:
            self.sweep()
            block.stream = stream
            if stream.capture is not None:
                block.graph = weakref.ref(stream.capture)
            if cached and nbytes:
                graph = stream.capture
                block.pool = graph.pools.setdefault(stream, Pool()) if graph else stream.pool
                block.reused = block.pool.take(nbytes)
                if graph is not None:
                    _overlay(block)
        return block

    def drop(self, block: Block, owner: object) -> None:
        """The program has let go of ``block``. ``owner`` holds its bytes, unless they are gone."""
        block.freed_at = _line(user_location())
        block.owner = owner
        self.dropped.append(block)

    def attach(self, block: Block) -> int:
        with self._system.lock:
            if not block.device_address and block.nbytes:
                block.device_address = self._system.attach(
                    block.name(), block.gpu, block.host, block.nbytes, poisoned=block.poisoned
                )
                bisect.insort(self._addresses, block.device_address)
                self._blocks[block.device_address] = block
                if block.reused:
                    self._before_first_use.add(block)
            return block.device_address

    def find(self, address: int) -> Block | None:
        index = bisect.bisect_right(self._addresses, address)
        block = self._blocks.get(self._addresses[index - 1]) if index else None
        return block if block and address < block.device_address + block.nbytes else None

    def access(
        self,
        address: int,
        nbytes: int,
        *,
        write: bool,
        shape: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> Access:
        """An access by a device address, which may be in a block or in any other buffer."""
        buffer = self.find(address) or Pointer(address)
        return Access(buffer, address - buffer.address(), nbytes, (*shape,), (*strides,), write)

    def mark_written(self, accesses: Iterable[Access]) -> None:
        for access in accesses:
            block = access.buffer
            if not access.write:
                continue
            if not isinstance(block, Block):
                self._system.mark_written(access)
                continue
            block.spoiled_by = None
            if block.poisoned:
                unseen = not block.device_address and access.covers(block.nbytes)
                block.poisoned = not unseen and self._system.mark_written(access)

    def check_written(self, origin: Origin, access: Access) -> Finding | None:
        """The finding, if the host is about to read unwritten or overwritten bytes."""
        if isinstance(block := access.buffer, Block):
            # A kernel may have written it since.
            if block.spoiled_by and (block.view(np.uint8) == _POISON).all():
                message = (
                    f"{origin.name} reads {block.name()}, which {block.spoiled_by.name} has "
                    f"overwritten at {_line(block.spoiled_by.location)}"
                )
                fix = "Replay graphs that share a pool in the order of their capture."
                return rules.finding("data-race", message, origin.location, fix=fix)
            block.spoiled_by = None
            if not block.poisoned:
                return None
        if (place := self._system.find_unwritten(access)) is None:
            return None
        fields: dict[str, int | str] = {"access": origin.name, "place": place}
        return Fact("poison-read", fields, origin.location, None, "ptx").finding()

    def check_alive(self, origin: Origin, accesses: Iterable[Access]) -> None:
        """Only a graph can hold on to an access after the program has freed its memory."""
        for access in accesses:
            if isinstance(block := access.buffer, Block) and block.is_freed:
                message = (
                    f"a graph replays {origin.name}, which {'writes' if access.write else 'reads'} "
                    f"{block.name()}, but that memory was freed at {block.freed_at}"
                )
                fix = (
                    "Keep each tensor that a graph uses alive, and in place, while it is replayed."
                )
                raise SyncError(rules.finding("out-of-bounds", message, origin.location, fix=fix))

    def first_used_by_host(self, accesses: Iterable[Access]) -> list[Block]:
        """The blocks of these accesses that reuse freed memory, and have not been used yet."""
        buffers = dict.fromkeys(access.buffer for access in accesses)
        return [block for block in buffers if isinstance(block, Block) and block.reused]

    def first_used_by_kernel(self, args: Sequence[bytes]) -> list[Block]:
        """Such blocks that a kernel's arguments point into, directly or through one table."""
        named = list(dict.fromkeys(self._named_by(args))) if self._before_first_use else []
        found = [block for block in named if block.reused]
        tables = [b for b in named if b.host and not b.reused and b.nbytes <= _LARGEST_TABLE]
        if tables and (
            others := sorted(set(self._before_first_use).difference(found), key=Block.address)
        ):
            low, high = others[0].device_address, others[-1].device_address + others[-1].nbytes
            for words in (table.view(np.uint64) for table in tables):
                pointers = np.unique(words[(words >= low) & (words < high)]).tolist()
                found += [block for block in map(self.find, pointers) if block and block.reused]
        return list(dict.fromkeys(found))

    def take_reused(self, block: Block) -> list[Freed]:
        freed, block.reused = block.reused, []
        self._before_first_use.discard(block)
        return freed

    @property
    def has_dropped(self) -> bool:
        return bool(self._pending_release)

    def must_reclaim(self, args: Sequence[bytes]) -> bool:
        """Whether dropped memory is piling up, or a kernel's arguments point into it."""
        piles_up = self._pending_bytes > _RECLAIM_AFTER_BYTES
        return piles_up or any(block.is_freed for block in self._named_by(args))

    def sweep(self) -> None:
        """Retire the blocks that the program has dropped, and release those that no work uses."""
        system = self._system
        while self.dropped:
            self._retire(self.dropped.popleft())
        while self._pending_release and system.done(self._pending_release[0][1]):
            block, _ = self._pending_release.popleft()
            self._pending_bytes -= block.nbytes
            self._release(block)
        while self.dead_addresses:
            del self._addresses[bisect.bisect_left(self._addresses, self.dead_addresses[0])]
            system.free(self.dead_addresses.popleft())

    def _retire(self, block: Block) -> None:
        graph, pool, block.pool = block.graph(), block.pool, None
        # In a capture, memory that other streams use is not reused at all.
        if pool is not None and not (graph and block.users):
            for freed in self._freed(block):
                pool.give(freed)
        if graph is not None and block.owner is not None:
            graph.keep(block)
        elif block.device_address and block.owner is not None:
            self._pending_release.append((block, self._system.record()))
            self._pending_bytes += block.nbytes
        else:
            self._release(block)

    def _freed(self, block: Block) -> list[Freed]:
        if block.reused:  # It was never used, so the earlier owners still matter.
            return self.take_reused(block)
        after = tuple(launch for stream in block.users for launch in stream.queued_work())
        return [Freed(block, 0, block.nbytes, block.freed_at, after)]

    def _release(self, block: Block) -> None:
        if block.device_address:
            self._system.revoke(block.device_address, block.freed_at)
        block.release()

    def _named_by(self, args: Sequence[bytes]) -> Iterator[Block]:
        words = (word for arg in args for word in memoryview(arg)[: len(arg) & -8].cast("Q"))
        return filter(None, map(self.find, words))


def _overlay(block: Block) -> None:
    """Add a captured block to ``overlaid`` of each other graph that has used its memory."""
    before = [freed.block for freed in block.reused]
    graphs = {*(g for each in before for g in (each.graph, *each.earlier_graphs) if g())}
    block.earlier_graphs = [graph for graph in graphs if graph() is not block.graph()]
    for graph in filter(None, (reference() for reference in block.earlier_graphs)):
        graph.overlaid[block] = None
