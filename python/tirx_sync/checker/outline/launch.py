"""The shape of a launch, and the thread and block indices that follow from it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from .model import Guard, SharedMemory
from .values import Symbol, Value, apply, unknown

# TVM's ScopeBinding numbers, then the names of its thread tags and of PTX's special registers.
CLUSTER, CTA, CTA_IN_CLUSTER, GROUP, WARP, WARP_IN_GROUP, LANE, THREAD, THREAD_IN_GROUP, PAIR = (
    range(10)
)
TAGS = {"blockIdx": CTA, "clusterCtaIdx": CTA_IN_CLUSTER, "threadIdx": THREAD}
_REGISTERS = {"ctaid": CTA, "cluster_ctaid": CTA_IN_CLUSTER, "clusterid": CLUSTER, "tid": THREAD}
AXES = ("x", "y", "z")
MAX_THREADS = 1024


class Launch:
    """Collects the extents that a kernel declares. The rest is read once all are in."""

    def __init__(self) -> None:
        self.declared: dict[tuple[int, int], Callable[[], Value]] = {}
        self.shared = SharedMemory()

    def _extents(self, binding: int) -> list[Value] | None:
        if not any((binding, axis) in self.declared for axis in range(3)):
            return None
        return [self.declared.get((binding, axis), lambda: Value(1))() for axis in range(3)]

    def _shape(self, binding: int, default: int | None = None) -> list[int] | None:
        extents = self._extents(binding)
        if extents is None:
            return None if default is None else [default, 1, 1]
        shape = [extent.constant for extent in extents if extent.constant]
        return shape if len(shape) == 3 else None

    @cached_property
    def _block_shape(self) -> list[int] | None:
        if self._extents(THREAD):
            return self._shape(THREAD)
        if self._extents(WARP):
            factors = [self._shape(WARP), self._shape(LANE, 32)]
        elif self._extents(THREAD_IN_GROUP):
            factors = [self._shape(GROUP), self._shape(THREAD_IN_GROUP)]
        else:
            factors = [self._shape(GROUP), self._shape(WARP_IN_GROUP, 4), self._shape(LANE, 32)]
        if None in factors:
            return None
        return [math.prod(factor[0] for factor in factors if factor), 1, 1]

    @cached_property
    def block(self) -> int | None:
        size = math.prod(self._block_shape) if self._block_shape else 0
        return size if 0 < size <= MAX_THREADS else None

    @cached_property
    def _cluster_shape(self) -> list[int] | None:
        if self._extents(CTA_IN_CLUSTER) or not self._extents(CLUSTER):
            return self._shape(CTA_IN_CLUSTER, 1)
        grid, clusters = self._shape(CTA), self._shape(CLUSTER)
        if grid is None or clusters is None:
            return None
        return [max(1, math.prod(grid) // math.prod(clusters)), 1, 1]

    @property
    def cluster(self) -> int | None:
        return math.prod(self._cluster_shape) if self._cluster_shape else None

    @cached_property
    def _grid(self) -> list[Value | None]:
        if extents := self._extents(CTA):
            return list(extents)
        clusters, shape = self._extents(CLUSTER) or [Value(1)] * 3, self._cluster_shape
        return [count * shape[axis] if shape else None for axis, count in enumerate(clusters)]

    def _block_index(self, axis: int) -> Value:
        extent = self._grid[axis]
        limit = None if extent is None else extent.constant
        if limit == 1:
            return Value()
        return Value.of(Symbol("input", (self, axis), name=f"blockIdx.{AXES[axis]}", limit=limit))

    @property
    def given(self) -> list[Guard]:
        """A block's index is within the grid, so the grid is not empty."""
        return [
            Guard.of(apply("lt", self._block_index(axis), extent))
            for axis, extent in enumerate(self._grid)
            if extent is not None and extent.terms
        ]

    @cached_property
    def thread(self) -> Value:
        """The thread's rank in its CTA."""
        return Value(np.arange(self.block)) if self.block else unknown()

    @cached_property
    def rank(self) -> Value:
        """The CTA's rank in its cluster."""
        if self._cluster_shape is None:
            return unknown()
        x, y, z = (self.index(CTA_IN_CLUSTER, axis) for axis in range(3))
        return x + (y + z * self._cluster_shape[1]) * self._cluster_shape[0]

    @cached_property
    def elected(self) -> Value:
        """One lane of each warp. Any would do for the rules, so it is taken to be the first."""
        return apply("not", self.index(LANE))

    def index(self, binding: int, axis: int = 0) -> Value:
        if binding == CTA:
            return self._block_index(axis)
        if binding == PAIR:
            return apply("floormod", self.rank, Value(2))
        if binding in (CLUSTER, CTA_IN_CLUSTER):
            if self._cluster_shape is None:
                return unknown()
            name = "floordiv" if binding == CLUSTER else "floormod"
            return apply(name, self._block_index(axis), Value(self._cluster_shape[axis]))
        shape = self._block_shape or [MAX_THREADS] * 3
        stride, extent = {
            THREAD: (math.prod(shape[:axis]), shape[axis]),
            LANE: (1, 32),
            WARP: (32, 32),
            WARP_IN_GROUP: (32, 4),
            GROUP: (128, 8),
            THREAD_IN_GROUP: (1, 128),
        }[binding]
        return apply("floormod", apply("floordiv", self.thread, Value(stride)), Value(extent))

    def register(self, name: str) -> Value | None:
        """A PTX special register, if it is one of the indices."""
        stem, _, axis = name.partition(".")
        if stem in _REGISTERS and axis in AXES:
            return self.index(_REGISTERS[stem], AXES.index(axis))
        if stem == "ntid" and axis in AXES and self._block_shape:
            return Value(self._block_shape[AXES.index(axis)])
        if stem == "laneid":
            return self.index(LANE)
        return self.rank if stem == "cluster_ctarank" else None
