"""What each of TVM's instructions, helpers and tile primitives does, in the outline's terms."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...compiler.stock import table
from .definitions import Point
from .expressions import Expr, Expressions, bits_of, item
from .model import VECTORS, Kind
from .values import Value, unknown
from .writes import Writes, may_be_address, space_of


class Effect(NamedTuple):
    """An operation, with its operands as expressions."""

    kind: Kind
    operands: dict[str, Expr]
    modifiers: frozenset[str] = frozenset()


# The first pattern that matches the start of an opcode gives its kind.
_KINDS = {
    r"tcgen05\.alloc": Kind.ALLOC,
    r"tcgen05\.dealloc": Kind.DEALLOC,
    r"tcgen05\.relinquish": Kind.RELINQUISH,
    r"tcgen05\.ld": Kind.TMEM_LOAD,
    r"tcgen05\.st": Kind.TMEM_STORE,
    r"tcgen05\.cp": Kind.TMEM_COPY,
    r"tcgen05\.shift": Kind.TMEM_SHIFT,
    r"tcgen05\.mma": Kind.MMA,
    r"tcgen05\.commit": Kind.COMMIT,
    r"tcgen05\.wait::ld": Kind.WAIT_LOAD,
    r"tcgen05\.wait::st": Kind.WAIT_STORE,
    r"tcgen05\.fence::before": Kind.FENCE_BEFORE,
    r"tcgen05\.fence::after": Kind.FENCE_AFTER,
    r"wgmma\.mma": Kind.WGMMA,
    r"mbarrier\.init": Kind.MBARRIER_INIT,
    r"mbarrier\.inval": Kind.MBARRIER_INVAL,
    r"mbarrier\.arrive|cp\.async\.mbarrier": Kind.MBARRIER_ARRIVE,
    r"mbarrier\.(expect|complete)_tx": Kind.MBARRIER_TX,
    r"mbarrier\.(try|test)_wait": Kind.MBARRIER_WAIT,
    r"cp\..*prefetch|cp\..*(commit_group|wait_)": None,
    r"(multimem\.)?cp\.|(st|red)\.async|clusterlaunchcontrol\.try": Kind.ASYNC_COPY,
    r"fence\.proxy\.async": Kind.PROXY_FENCE,
    r"fence\.(proxy|mbarrier_init)": None,
    r"fence": Kind.FENCE,
    r"barrier\.cluster": Kind.CLUSTER_BARRIER,
    r"bar\.warp": Kind.WARP_BARRIER,
    r"bar": Kind.BARRIER,
    r"(ld|st)\.(.*\.)?(mmio|volatile|relaxed|acquire|release|cv)\.": Kind.STRONG,
    r"(atom|red|multimem)\.": Kind.STRONG,
    r"ld\.": Kind.LOAD,
    r"st\.|stmatrix": Kind.STORE,
}
_OPERANDS = {
    "addr": "address",
    "dst": "address",
    "dst_mem": "address",
    "p": "address",
    "src_mem": "source",
    "s_desc": "source",
    "a_desc": "source",
    "b_desc": "source_b",
    "mbar": "mbarrier",
    "taddr": "tmem",
    "d_tmem": "tmem",
    "a_tmem": "tmem_a",
    "ncols": "columns",
    "count": "count",
    "tx_count": "bytes",
    "cp_size": "size",
}
_BARRIER_OPERANDS = {"a": "id", "b": "count"}
_ALIGNED_SYNC = frozenset({"sync", "aligned"})
_CTA_SYNC = Effect(Kind.BARRIER, {"id": 0}, _ALIGNED_SYNC)
# What rules look for in CUDA source. Code that cannot be seen may have all of it.
_MENTIONS = ("tcgen05.alloc", "tcgen05.dealloc", "tcgen05", "mbarrier.init", "proxy.async")
UNSEEN = Effect(Kind.FOREIGN, {}, frozenset(_MENTIONS))
_HELPERS: dict[str, Callable[[Sequence[Expr]], list[Effect]]] = {
    "tirx.cuda.cta_sync": lambda _: [_CTA_SYNC],
    "tirx.cuda.cta_reduce": lambda _: [_CTA_SYNC],
    "tirx.cuda.syncthreads_and": lambda _: [_CTA_SYNC],
    "tirx.cuda.syncthreads_or": lambda _: [_CTA_SYNC],
    "tirx.cuda.grid_sync": lambda _: [_CTA_SYNC, Effect(Kind.FOREIGN, {})],
    "tirx.tvm_storage_sync": lambda args: [
        Effect(Kind.WARP_BARRIER, {}) if args[0].value == "warp" else _CTA_SYNC
    ],
    "tirx.cuda.warp_sync": lambda _: [Effect(Kind.WARP_BARRIER, {})],
    "tirx.cuda.warpgroup_sync": lambda args: [
        Effect(Kind.BARRIER, {"id": args[0], "count": 128}, _ALIGNED_SYNC)
    ],
    "tirx.cuda.cluster_sync": lambda _: [
        Effect(Kind.CLUSTER_BARRIER, {}, frozenset({"arrive", "wait", "aligned"}))
    ],
    "tirx.cuda.mbarrier_wait": lambda args: [Effect(Kind.MBARRIER_WAIT, {"mbarrier": args[0]})],
    "tirx.cuda.mbarrier_wait_acquire_cluster": lambda args: [
        Effect(Kind.MBARRIER_WAIT, {"mbarrier": args[0]})
    ],
    "tirx.cuda.thread_fence": lambda _: [Effect(Kind.FENCE, {})],
    "tirx.cuda.wait_until": lambda _: [Effect(Kind.STRONG, {})],
    "tirx.cuda.atomic_add": lambda _: [Effect(Kind.STRONG, {})],
    "tirx.cuda.atomic_cas": lambda _: [Effect(Kind.STRONG, {})],
    "tirx.atomic_add": lambda _: [Effect(Kind.STRONG, {})],
    "tirx.tvm_thread_allreduce": lambda _: [Effect(Kind.FOREIGN, {})],
    "tirx.call_extern": lambda _: [UNSEEN],
    "tirx.cuda.func_call": lambda args: _inline_source(str(args[-1].value), list(args)[1:-1]),
    "tirx.break_loop": lambda _: [Effect(Kind.BREAK, {})],
    "tirx.continue_loop": lambda _: [Effect(Kind.CONTINUE, {})],
    "tirx.thread_return": lambda _: [Effect(Kind.EXIT, {})],
}
HELPERS = frozenset(_HELPERS)
_READING_HELPERS = frozenset(
    f"tirx.cuda.{name}"
    for name in ("mbarrier_wait", "mbarrier_wait_acquire_cluster", "printf", "wait_until")
)
_MAY_SYNCHRONIZE = re.compile(
    r"bar(rier)?\b|barrier|syncthreads|syncwarp|fence|tcgen05|atom|acquire|release|relaxed|"
    r"\bsync\(|\b(red|st)\.|volatile\W*(\*|\w)|nvshmem|\btrap\b|\bexit\b"
)
_ONLY_READS = re.compile(
    r"ld|prefetch|fence|mbarrier|multimem\.ld|cp\..*(prefetch|mbarrier\.arrive)"
)
_OWN_HELPER = re.compile(
    r" tirx_sync_(?!clc).*?\b((?:tcgen05|mbarrier|multimem|ld|atom)\.[\w.:]+) ", re.DOTALL
)


@functools.cache
def _kind(opcode: str) -> Kind | None:
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, opcode)), None)


def helper(name: str, args: Sequence[Expr]) -> list[Effect]:
    """The effects of a call that is not a PTX instruction."""
    if name.startswith("tirx.nvshmem."):
        return [Effect(Kind.FOREIGN, {})]
    return _HELPERS[name](args) if name in _HELPERS else []


def record_writes(
    name: str, args: Sequence[Expr], writes: Writes, by_reference: Sequence[Expr]
) -> None:
    """Record the global memory that a call, which is not a PTX instruction, may write."""
    text = getattr(args[0], "value", None) if args else None
    text = text if isinstance(text, str) else ""
    if text.startswith("runtime.cuTensorMapEncode"):
        writes.derive(args[1], args[4])
    elif name.startswith("tirx.nvshmem."):
        writes.anywhere()  # Other GPUs run it too.
    elif text.startswith("tirx_sync_atom"):
        writes.through(args[1])
    elif name not in _READING_HELPERS and not text.startswith("tirx_sync_"):
        unseen = "call" in name
        for arg in filter(may_be_address, args[:1] if "atomic" in name else args):
            (writes.lend if unseen else writes.through)(arg)
        for arg in by_reference:
            if type(arg).__name__ == "TensorLoad":
                writes.through(arg.source)


def _inline_source(source: str, args: list[Expr]) -> list[Effect]:
    if (own := _OWN_HELPER.search(source)) and (kind := _kind(own[1])):
        if kind is Kind.LOAD:
            return []
        outputs = source.partition(")")[0].count("&")
        first = {Kind.STRONG: "address", Kind.MBARRIER_WAIT: "mbarrier"}.get(kind, "tmem")
        operands = {first: args[outputs]}
        if kind is Kind.MMA:
            descriptors = [arg for arg in args if arg.ty.dtype.bits == 64]
            operands.update(zip(("source", "source_b"), descriptors, strict=False))
        return [Effect(kind, operands, frozenset(own[1].split(".")))]
    code = re.sub(r"asm\w*\s+_*volatile", "asm", source)
    if not _MAY_SYNCHRONIZE.search(code):
        return []
    return [Effect(Kind.FOREIGN, {}, frozenset(word for word in _MENTIONS if word in code))]


class _Form(NamedTuple):
    """An opcode, and where its operands lie among a call's arguments."""

    opcode: str
    kind: Kind | None
    modifiers: frozenset[str]
    operands: dict[str, int]
    outputs: list[int]
    predicate: int | None
    targets: list[int]  # The addresses that it may write through.


@functools.cache
def _form(name: str, strings: tuple[str, ...]) -> _Form:
    entry, (*tokens, marker) = table.TABLE[name], strings
    opcode = ".".join([entry.ptx_name, *filter(None, tokens)])
    kind, flags = _kind(opcode), marker.split(",")
    sunk = {int(flag[1:]) for flag in flags if re.fullmatch(r"s\d+", flag)}
    names = _BARRIER_OPERANDS if kind is Kind.BARRIER else _OPERANDS
    if "mbarrier" in opcode.split("."):
        names = {**names, "addr": "mbarrier"}
    if "expect_tx" in tokens:
        names = {**names, "count": "bytes"}
    outputs: list[int] = []
    operands, targets, position = {}, [], 0
    mods = table.mods(entry, tokens)
    for slot, first, lanes in table.operand_layout(entry, mods):
        present = sum(first + lane not in sunk for lane in range(lanes))
        if slot.rw != "r":
            outputs += range(position, position + present)
        elif slot.name in names and present:
            operands[names[slot.name]] = position
        if slot.kind == "addr" and _may_write_global(opcode, slot, mods):
            targets.append(position)
        position += present
    modifiers = {*opcode.split("."), *(["aligned"] if entry.ptx_name == "bar" else [])}
    predicate = position if "pred" in flags else None
    return _Form(opcode, kind, frozenset(modifiers), operands, outputs, predicate, targets)


def _may_write_global(opcode: str, slot: Any, mods: dict[str, str]) -> bool:
    if _ONLY_READS.match(opcode) or slot.name == "src_mem":
        return False
    if slot.name == "tmap":
        return mods.get("dst") == "global"
    return table.operand_space(slot, mods) in ("", "global")


@functools.cache
def only_computes(op_name: str) -> bool:
    """Whether an op is an instruction that does no more than write its first operand.

    Most are, and they are not worth taking apart unless their result is needed.
    """
    entry = table.TABLE.get(op_name.removeprefix("tirx.ptx."))
    if entry is None or not entry.operands:
        return False
    first, *rest = entry.operands
    plain = all(slot.kind != "addr" and slot.rw == "r" for slot in rest)
    return plain and first.rw == "w" and first.lanes == 1 and not entry.name.startswith("bar")


class Instruction:
    """A call of ``T.ptx``."""

    def __init__(self, name: str, call: Expr) -> None:
        self._args = args = call.args
        count = len(args)
        strings = range(count - 1 - len(table.TABLE[name].slots), count)
        self._form = form = _form(name, tuple([item(args, at).value for at in strings]))
        self.predicate = None if form.predicate is None else item(args, form.predicate)

    @staticmethod
    def of(op_name: str, call: Expr) -> Instruction | None:
        name = op_name.removeprefix("tirx.ptx.")
        return Instruction(name, call) if name in table.TABLE else None

    @functools.cached_property
    def outputs(self) -> list[Expr]:
        return [item(self._args, position) for position in self._form.outputs]

    @property
    def targets(self) -> list[Expr]:
        """The pointers, or tensor maps, through which it may write global memory."""
        return [item(self._args, position) for position in self._form.targets]

    @property
    def is_multicast(self) -> bool:
        return self._form.opcode.startswith("multimem")

    @property
    def effects(self) -> list[Effect]:
        form = self._form
        if form.kind is None or (form.kind is Kind.LOAD and not form.modifiers & VECTORS):
            return []
        operands = {name: item(self._args, position) for name, position in form.operands.items()}
        return [Effect(form.kind, operands, form.modifiers)]

    def result(self, expressions: Expressions, point: Point, output: int) -> Value:
        """What it leaves in one of its outputs."""
        stem, form = self._form.opcode.partition(".")[0], self._form

        def argument(position: int) -> Value:
            return expressions.value(item(self._args, len(form.outputs) + position), point)

        if form.kind is Kind.LOAD:
            width = self.outputs[0].ty.dtype.bits // 8
            return expressions.loaded(argument(0) + Value(output * width), point, 8 * width)
        if stem == "mapa":
            return expressions.mapped(argument(0), argument(1))
        if stem == "elect" and output == 1:
            return expressions.launch.elected
        if stem == "shfl" and output == 0:
            return expressions.shuffled(argument(0), point)
        if stem == "cvta" or (stem == "mov" and self._moves_one()):
            return argument(0)
        return unknown(point.loop)

    def _moves_one(self) -> bool:
        return len(self.outputs) == 1 and self._args[0].ty.dtype == self._args[1].ty.dtype


def store(stmt: Any, lanes: int | None) -> Effect | None:
    """An assignment to shared memory, or of a vector. ``lanes`` is that of a vectorized loop."""
    space, value = space_of(stmt.buffer), stmt.value
    if space not in ("global", "shared"):
        return None
    last: Expr = stmt.indices[-1] if stmt.indices else None
    if type(last).__name__ == "Ramp" and getattr(last.stride, "value", None) == 1:
        size, modifiers = bits_of(value.ty) // 8, {space}
    elif lanes:
        size, modifiers = lanes * bits_of(value.ty) // 8, {space, "vectorized"}
    else:
        return Effect(Kind.STORE, {"address": stmt}) if space == "shared" else None
    return Effect(Kind.STORE, {"address": stmt, "size": size}, frozenset(modifiers))


def regions(call: Any) -> Iterator[Expr]:
    return (arg for arg in call.args if type(arg).__name__ == "TensorRegion")


def tile_primitive(call: Any) -> list[Effect]:
    """The effects of a tile primitive, by the memories of its operands."""
    name, config = call.op.name.removeprefix("tirx.tile."), call.config
    tiles = list(regions(call))
    spaces = [space_of(tile.source) for tile in tiles]
    group = config.get("cta_group", 1)
    modifiers = frozenset({f"cta_group::{getattr(group, 'value', group)}"})
    if name == "gemm_async":
        a = "tmem_a" if spaces[1] == "tmem" else "source"
        return [Effect(Kind.MMA, {"tmem": tiles[0], a: tiles[1], "source_b": tiles[2]}, modifiers)]
    if spaces[:2] == ["tmem", "shared"]:
        return [Effect(Kind.TMEM_COPY, {"tmem": tiles[0], "source": tiles[1]}, modifiers)]
    if spaces[:1] == ["tmem"]:
        return [Effect(Kind.TMEM_STORE, {"tmem": tiles[0]})]
    if "tmem" in spaces:
        return [Effect(Kind.TMEM_LOAD, {"tmem": tiles[spaces.index("tmem")]})]
    if name == "copy_async":
        operands = {"address": tiles[0], "source": tiles[1]}
        if config.get("mbar") is not None and "remote_cta_id" not in config:
            operands["mbarrier"] = config["mbar"]
        return [Effect(Kind.ASYNC_COPY, operands, frozenset({"bulk"}))]
    effects = [Effect(Kind.STORE, {"address": tiles[0]})] if spaces[:1] == ["shared"] else []
    if "shared" in spaces and not name.startswith("copy"):
        # Reductions and elementwise operators in shared memory end with a barrier of their own.
        effects.append(Effect(Kind.WARP_BARRIER if call.scope.name == "warp" else Kind.FOREIGN, {}))
    return effects
