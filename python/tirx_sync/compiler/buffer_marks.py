"""Tell the simulator which buffers each line of a kernel names, in a comment of the CUDA.

``sim/source_notes.py`` reads it. A comment cannot change the instructions that NVRTC emits.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import linecache
import os
import re
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..diagnostics import Location
from ..toolchain.line_info import NOTES_MARK, read_marks
from . import device_code
from .buffer_extents import Extent, Extents, op_name

_UNKNOWN = -1  # In place of the index of a buffer whose extent is not known.
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PURE = 1  # TVM's CallEffectKind.
# These reach the element whose address they are given, and no other.
_ONE_ELEMENT = ("tirx.ptx.", "tirx.cuda.atomic_", "tirx.cuda.mbarrier_wait", "tirx.cuda.wait_until")
_SAME_ADDRESS = ("tirx.cuda.cvta_generic_to_shared", "tirx.reinterpret")
_BARRIERS = ("tirx.cuda.cta_sync", "tirx.cuda.cluster_sync", "tirx.cuda.warp_sync")

_NO_MEMORY = ("tirx.cuda.mov_sreg", "tirx.ptx.add", "tirx.ptx.fence", "tirx.ptx.fence_proxy")


@dataclass
class _Line:
    """Indices of buffers. It is ``opaque`` if it may reach other memory too."""

    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    opaque: bool = False
    selects: bool = False  # Which buffer an access goes to may depend on a condition.
    unbounded: set[str] = field(default_factory=set)  # Its buffers whose extent is not known.


@dataclass
class _Loop:
    var: Any
    invariant: set[int] = field(default_factory=set)  # Buffers whose index may not change in it.
    has_barrier: bool = False


class _Reader:
    """Goes through one kernel in the order of its CUDA, where a mark lasts until the next."""

    def __init__(self, extents: Extents) -> None:
        self.buffers: dict[Extent, int] = {}
        self.lines: dict[Location, _Line] = collections.defaultdict(_Line)
        self.movable: set[int] = set()
        self._extents = extents
        self._line = _Line()
        self._loops: list[_Loop] = []

    def read(self, node: Any) -> None:
        callbacks = [
            ((tirx.For, tirx.While), self._loop),
            ((tirx.AllocBuffer, tirx.DeclBuffer), lambda _: tvm_ffi.WalkResult.SKIP),
            (tirx.BufferStore, self._store),
            (tirx.TilePrimitiveCall, self._tile_primitive),
            (tvm.ir.TensorLoad, self._load),
            ((tirx.Select, tirx.IfThenElse), lambda _: setattr(self._line, "selects", True)),
            (tvm.ir.Call, self._call),
        ]
        tvm_ffi.structural_walk(node, callbacks, order="pre")

    def _loop(self, stmt: tirx.For | tirx.While) -> Any:
        counted = isinstance(stmt, tirx.For)
        self._loops.append(loop := _Loop(stmt.loop_var if counted else None))
        for part in (stmt.min, stmt.extent, stmt.step) if counted else (stmt.condition,):
            self.read(part)
        self.read(stmt.body)
        self._loops.pop()
        if not loop.has_barrier:
            self.movable |= loop.invariant
        return tvm_ffi.WalkResult.SKIP

    def _tile_primitive(self, stmt: tirx.TilePrimitiveCall) -> Any:
        for arg in stmt.args:
            buffer = getattr(arg, "source", getattr(arg, "buffer", arg))
            if tirx.is_buffer_var(buffer):
                self.movable |= self._index(buffer)
        self._line.opaque = True
        return tvm_ffi.WalkResult.SKIP

    def _call(self, call: tvm.ir.Call) -> Any:
        name = op_name(call)
        if name == "tirx.call_extern" and (mark := read_marks(str(call.args[0].value))):
            seen = self.lines[mark[1]]
            seen.selects |= bool(seen.reads or seen.writes)  # It has several statements.
            self._line = seen
        elif name.endswith("if_then_else"):
            self._line.selects = True
        elif name in _BARRIERS:
            for loop in self._loops:
                loop.has_barrier = True
        elif name.startswith(_ONE_ELEMENT) and any(e is not None for e in map(_element, call.args)):
            for arg in call.args:
                if (element := _element(arg)) is None:
                    self.read(arg)
                else:
                    self._line.reads |= self._index(element.source)
                    self._line.writes |= self._index(element.source)
                    self.read(element.indices)
            return tvm_ffi.WalkResult.SKIP
        elif not _is_arithmetic(call):
            self._line.opaque = True
            if (element := _element(call)) is not None:
                self.movable |= self._index(element.source)
        return None

    def _load(self, load: tvm.ir.TensorLoad) -> None:
        self._line.reads |= self._access(load.source, load.indices)

    def _store(self, store: tirx.BufferStore) -> None:
        self._line.writes |= self._access(store.buffer, store.indices)

    def _access(self, buffer: Any, indices: Any) -> set[int]:
        if (index := self._index(buffer)) and self._loops:
            used: set[int] = set()
            tvm_ffi.structural_walk(indices, (tvm.ir.Var, lambda var: used.add(hash(var))))
            for loop in self._loops:
                if hash(loop.var) not in used:
                    loop.invariant |= index
        return index

    def _index(self, buffer: Any) -> set[int]:
        """The number of a buffer in shared or global memory, and nothing for any other."""
        if not buffer.scope().startswith(("shared", "global")):
            return set()
        extent = self._extents.of(buffer)
        if extent is None:
            self._line.unbounded.add(buffer.name)
        return {self.buffers.setdefault(extent, len(self.buffers)) if extent else _UNKNOWN}


def _element(pointer: Any) -> Any:
    """The element of shared or global memory of which ``pointer`` is plainly the address."""
    while op_name(pointer) in _SAME_ADDRESS:
        pointer = pointer.args[0]
    element: Any = pointer.args[0] if op_name(pointer) == "tirx.address_of" else None
    is_element = isinstance(element, tvm.ir.TensorLoad)
    return element if is_element and element.source.scope() != "local" else None


def _is_arithmetic(call: tvm.ir.Call) -> bool:
    name = op_name(call)
    if name in _NO_MEMORY:
        return True
    if not name or name in ("tirx.address_of", "tirx.buffer_data") or "extern" in name:
        return False
    effect = call.op.get_attr("TCallEffectKind")
    return effect is not None and effect <= _PURE and not name.startswith(("tirx.ptx", "tirx.cuda"))


def _shown_names(extents: list[Extent]) -> list[str]:
    """TVM calls the member of an object ``x__member``. One such buffer goes by ``x`` alone."""
    names = [extent.name for extent in extents]
    owners = collections.Counter(name.partition("__")[0] for name in set(names))
    return [
        name.partition("__")[0] or name
        if owners[name.partition("__")[0]] == 1
        else name.replace("__", ".")
        for name in names
    ]


def _unchecked(lines: dict[Location, _Line]) -> list[str]:
    """The buffers of unknown extent that the user's source indexes, unlike a protocol's state."""
    return sorted(
        {
            name or "an unnamed buffer"
            for where, line in lines.items()
            if not where.file.startswith(_PACKAGE)
            for name in line.unbounded
            if re.search(
                rf"\b{re.escape(name)}(\[|\.ptr_to\b)", linecache.getline(where.file, where.line)
            )
        }
    )


def _notes(kernel: tirx.Stmt, extents: Extents, ignore: frozenset[str]) -> str:
    reader = _Reader(extents)
    reader.read(kernel)
    buffers = list(reader.buffers)
    notes = {
        "ignore": sorted(ignore),
        "unchecked": _unchecked(reader.lines),
        "any_may_move": _UNKNOWN in reader.movable,
        "buffers": [
            dataclasses.asdict(extent) | {"name": name, "may_move": index in reader.movable}
            for index, (extent, name) in enumerate(zip(buffers, _shown_names(buffers), strict=True))
        ],
        "lines": [
            [where.file, where.line, sorted(line.reads), sorted(line.writes), line.selects]
            for where, line in reader.lines.items()
            if not line.opaque and _UNKNOWN not in line.reads | line.writes
            if any(buffers[index].is_view for index in line.reads | line.writes)
        ],
    }
    return NOTES_MARK + json.dumps(notes)


def add_notes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """End each kernel of ``func``, whose lines are marked, with a comment on its buffers."""
    extents, ignore = Extents(func), rules.ignored_by(func)

    def annotate(stmt: tirx.Stmt, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        if device_code.starts_kernel(stmt):
            return mutator.default_mutate(stmt)
        comment = tirx.call_extern("void", _notes(stmt, extents, ignore))
        return tirx.SeqStmt([stmt, tirx.Evaluate(comment)])

    target = func.attrs.get("target")
    if target is None or target.host is None:
        return func
    return device_code.rewrite(func, (tirx.Stmt,), annotate)
