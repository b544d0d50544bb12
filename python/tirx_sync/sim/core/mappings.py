"""Where the caller's arrays lie in global memory, and how long the machine holds on to them."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from . import arrays
from .arrays import HostArray
from .native import core, unwrap

_LARGEST_WHOLE = 16 << 30
_start = attrgetter("start")


@dataclass(eq=False)
class Window:
    """An array's range of host memory, with device addresses and bounds of its own."""

    name: str
    start: int
    end: int
    read_only: bool
    address: int
    whole: _Whole
    storage: Callable[[], Any]  # A weak reference to what owns the memory, if that is known.
    extent: tuple[int, int] | None  # Of the storage, when it was mapped.
    held: object = None  # What keeps the memory alive.
    kept: bool = False

    def has_moved(self) -> bool:
        return arrays.extent_of(self.storage()) != self.extent


@dataclass(eq=False)
class _Whole:
    """Host memory that windows share. The race detector knows a byte by its address here."""

    start: int
    end: int
    address: int
    windows: list[Window] = field(default_factory=list)  # By `start`.
    longest: int = 0

    def find(self, array: HostArray) -> Window | None:
        """The shortest window that has all of ``array``. A kept one serves read-only parts too."""
        end = array.address + array.nbytes
        first = bisect.bisect_left(self.windows, end - self.longest, key=_start)
        last = bisect.bisect_right(self.windows, array.address, key=_start)
        fitting = (
            window
            for window in self.windows[first:last]
            if end <= window.end and not window.has_moved()
            if array.read_only == window.read_only or (array.read_only and window.kept)
        )
        return min(fitting, key=lambda window: window.end - window.start, default=None)


class Mappings:
    """An array is held while a queued launch may use it, and stays mapped while it lives."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._wholes: list[_Whole] = []  # Disjoint, by `start`.
        self._held: dict[Window, None] = {}
        self._watchers: dict[Window, weakref.ref[Any]] = {}
        self._dead: list[Window] = []  # The garbage collector appends, from any thread.
        self.merged = False  # Set when memory that had addresses becomes part of a larger whole.

    def place(self, array: HostArray, name: str, gpu: int, *, keep: bool) -> int:
        """The device address of ``array``. A part of an array that has one shares its bounds."""
        self._drop_dead()
        index = bisect.bisect_right(self._wholes, array.address, key=_start)
        window = self._wholes[index - 1].find(array) if index else None
        window = window or self._open(array, name, gpu)
        window.held = window.held or (array, window.storage())
        window.kept |= keep
        self._held[window] = None
        return window.address + array.address - window.start

    def take_moved(self) -> list[str]:
        """Unmap the arrays that are held but no longer where they were, and return their names."""
        self._drop_dead()
        moved = [window for window in self._held if window.has_moved()]
        for window in moved:
            self._close(window)
        return [window.name for window in moved]

    def let_go(self, *, idle: bool) -> None:
        """No launch is queued, and so only the arrays that were to be kept are still held.

        Until the host has waited for everything, so is a wrapper of memory that may come again.
        """
        for window in list(self._held):
            if not window.kept and (idle or arrays.owns_memory(window.storage())):
                del self._held[window]
                self._watch(window)
        self._drop_dead()

    def _watch(self, window: Window) -> None:
        dead = self._dead
        if (storage := window.storage()) is None:
            dead.append(window)
        elif window not in self._watchers:
            self._watchers[window] = weakref.ref(storage, lambda _: dead.append(window))
        window.held = None

    def _open(self, array: HostArray, name: str, gpu: int) -> Window:
        start, end = array.address, array.address + array.nbytes
        storage = arrays.storage_of(array)
        extent = arrays.extent_of(storage)
        read_only = array.read_only or arrays.is_write_protected(array, storage)
        address = self._buffer(name, gpu, start, end, read_only)
        # Taking in all of the storage at once spares its other views a merge.
        if extent and extent[0] <= start and end <= extent[1] <= extent[0] + _LARGEST_WHOLE:
            whole = self._cover(*extent, name, gpu)
        else:
            whole = self._cover(start, end, name, gpu)
        reference = (lambda: None) if storage is None else weakref.ref(storage)
        window = Window(name, start, end, read_only, address, whole, reference, extent)
        self._embed(window, whole)
        return window

    def _cover(self, start: int, end: int, name: str, gpu: int) -> _Whole:
        first = bisect.bisect_right(self._wholes, start, key=attrgetter("end"))
        last = bisect.bisect_left(self._wholes, end, key=_start)
        parts = self._wholes[first:last]
        if parts:
            if parts[0].start <= start and end <= parts[0].end:
                return parts[0]
            start, end = min(start, parts[0].start), max(end, parts[-1].end)
            self.merged = True
        whole = _Whole(start, end, self._buffer(name, gpu, start, end, read_only=False))
        for part in parts:
            for window in part.windows:
                self._embed(window, whole)
            core().free(self._handle, part.address)
        self._wholes[first:last] = [whole]
        return whole

    def _embed(self, window: Window, whole: _Whole) -> None:
        core().embed(self._handle, window.address, whole.address)
        window.whole = whole
        bisect.insort(whole.windows, window, key=_start)
        whole.longest = max(whole.longest, window.end - window.start)

    def _buffer(self, name: str, gpu: int, start: int, end: int, read_only: bool) -> int:
        nbytes = end - start
        return unwrap(core().map_buffer(self._handle, name, gpu, start, nbytes, read_only, False))

    def _drop_dead(self) -> None:
        while self._dead:
            window = self._dead.pop()
            if window not in self._held:
                self._close(window)

    def _close(self, window: Window) -> None:
        self._held.pop(window, None)
        self._watchers.pop(window, None)
        whole = window.whole
        first = bisect.bisect_left(whole.windows, window.start, key=_start)
        del whole.windows[whole.windows.index(window, first)]
        core().free(self._handle, window.address)
        if not whole.windows:
            del self._wholes[bisect.bisect_left(self._wholes, whole.start, key=_start)]
            core().free(self._handle, whole.address)
