"""What each of TVM's instructions, helpers and tile primitives does, in the outline's terms."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm

from ...compiler.expansion import own_helper
from ...compiler.stock import table
from .definitions import Point
from .expressions import Expressions
from .model import VECTORS, Kind
from .syntax import Expr, bits_of, identity, item, items, may_be_address, pointee, space_of
from .values import Value, unknown
from .writes import Writes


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
    r"wgmma\.fence": Kind.WGMMA_FENCE,
    r"(wgmma|cp\.async\.bulk)\.commit_group": Kind.COMMIT_GROUP,
    r"(wgmma|cp\.async\.bulk)\.wait_group": Kind.WAIT_GROUP,
    r"setmaxnreg": Kind.SET_REGISTERS,
    r"griddepcontrol\.wait": Kind.GRID_WAIT,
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
    "size": "copied",
    "group": "pending",
    "nreg": "registers",
    "tmap": "tensor_map",
}
# What the first input of an intrinsic's CUDA helper is.
_FIRST_INPUT = {
    Kind.STRONG: "address",
    Kind.MBARRIER_WAIT: "mbarrier",
    Kind.MMA: "tmem",
    Kind.TMEM_SHIFT: "tmem",
}
_WGMMA_A_REGISTERS = 4
_CANCEL_ANSWER_BYTES = 16
_BARRIER_OPERANDS = {"a": "id", "b": "count"}
_ALIGNED_SYNC = frozenset({"sync", "aligned"})
_CTA_SYNC = Effect(Kind.BARRIER, {"id": 0}, _ALIGNED_SYNC)
# What rules look for in CUDA source. Code that cannot be seen may have all of it.
_MENTIONS = (
    *("tcgen05.alloc", "tcgen05.dealloc", "tcgen05", "mbarrier.init", "proxy.async"),
    *("wgmma.", "commit_group", "wait_group", "_tx", "griddepcontrol", "GridDependency"),
)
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
    "tirx.cuda.func_call": lambda args: _call(args),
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
    r"\bsync\(|\b(red|st)\.|volatile\W*(\*|\w)|nvshmem|\btrap\b|\bexit\b|"
    r"wgmma\.|_group\b|griddepcontrol|GridDependency"
)


@functools.cache
def _kind(opcode: str) -> Kind | None:
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, opcode)), None)


def helper(name: str, args: Sequence[Expr]) -> list[Effect]:
    """The effects of a call that is not a PTX instruction."""
    if name.startswith("tirx.nvshmem."):
        return [Effect(Kind.FOREIGN, {})]
    return _HELPERS[name](args) if name in _HELPERS else []


def callee(args: Sequence[Expr]) -> str:
    """The name that a call of a function by its name has as its first argument."""
    text = getattr(args[0], "value", None) if args else None
    return text if isinstance(text, str) else ""


def encoded_box_bytes(args: Sequence[Expr]) -> int | None:
    """The bytes in a box of the map that a call of ``cuTensorMapEncodeTiled`` makes, if plain."""
    constants: list[Any] = [getattr(arg, "value", None) for arg in args[2:]]
    dtype, rank, _, *fields = constants
    if not (isinstance(dtype, str) and isinstance(rank, int) and len(fields) == 4 * rank + 3):
        return None
    box, steps = fields[2 * rank - 1 : 3 * rank - 1], fields[3 * rank - 1 : 4 * rank]
    bits = tvm.DataType(dtype).bits
    dense = steps == [1] * rank + [0] and bits >= 8  # The last is the interleave.
    return math.prod(box) * bits // 8 if dense and all(type(n) is int for n in box) else None


def record_writes(
    name: str, args: Sequence[Expr], writes: Writes, by_reference: Sequence[Expr]
) -> None:
    """Record the global memory that a call, which is not a PTX instruction, may write."""
    if callee(args).startswith("runtime.cuTensorMapEncode"):
        writes.derive(args[1], args[4])
    elif name.startswith("tirx.nvshmem."):
        writes.anywhere()  # Other GPUs run it too.
    elif own := own_helper(args):
        if any(opcode.partition(".")[0] == "atom" for opcode in own.opcodes):
            writes.through(args[1])
    elif name not in _READING_HELPERS:
        unseen = "call" in name
        for arg in filter(may_be_address, args[:1] if "atomic" in name else args):
            (writes.lend if unseen else writes.through)(arg)
        for arg in by_reference:
            if type(arg).__name__ == "TensorLoad":
                writes.through(arg.source)


def own_kind(args: Sequence[Expr]) -> Kind | None:
    """The kind of a call's last instruction, if an intrinsic wrote it as a CUDA helper."""
    own = own_helper(args)
    return _kind(own.opcodes[-1]) if own and own.opcodes else None


def _call(call: Sequence[Expr]) -> list[Effect]:
    args, source = list(call)[1:-1], str(call[-1].value)
    if own := own_helper(call):
        if (kind := own_kind(call)) is None or kind is Kind.LOAD:
            return []
        first = _FIRST_INPUT.get(kind)
        operands = {first: args[own.outputs]} if first else {}
        if kind is Kind.MMA:
            descriptors = [arg for arg in args if arg.ty.dtype.bits == 64]
            operands.update(zip(("source", "source_b"), descriptors, strict=False))
        return [Effect(kind, operands, frozenset(own.opcodes[-1].split(".")))]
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
    accesses: list[int]  # The addresses that may be in global memory.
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
    operands, accesses, targets, position = {}, [], [], 0
    mods = table.mods(entry, tokens)
    for slot, first, lanes in table.operand_layout(entry, mods):
        present = sum(first + lane not in sunk for lane in range(lanes))
        if slot.rw != "r":
            outputs += range(position, position + present)
        elif slot.name in names and present:
            operands[names[slot.name]] = position
        if slot.kind == "addr" and _may_be_global(opcode, slot, mods):
            accesses.append(position)
            reads = mods.get("dst") != "global" if slot.name == "tmap" else slot.name == "src_mem"
            if not (reads or opcode.startswith(("ld", "multimem.ld"))):
                targets.append(position)
        position += present
    modifiers = {*opcode.split("."), *(["aligned"] if entry.ptx_name == "bar" else [])}
    predicate = position if "pred" in flags else None
    return _Form(
        opcode, kind, frozenset(modifiers), operands, outputs, predicate, accesses, targets
    )


def _may_be_global(opcode: str, slot: Any, mods: dict[str, str]) -> bool:
    if re.search(r"prefetch|^fence|mbarrier\.", opcode):
        return False
    return slot.name == "tmap" or table.operand_space(slot, mods) in ("", "global")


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
    def kind(self) -> Kind | None:
        return self._form.kind

    @property
    def accesses(self) -> list[Expr]:
        """The pointers, or tensor maps, through which it may read or write global memory."""
        return [item(self._args, position) for position in self._form.accesses]

    @property
    def inputs(self) -> list[Expr]:
        return [arg for at, arg in enumerate(items(self._args)) if at not in self._form.outputs]

    @property
    def registers(self) -> dict[str, Expr]:
        """A wgmma's accumulators, and A if that is in registers, by their operands' names."""
        a = [] if "source" in self._form.operands else self.inputs[:_WGMMA_A_REGISTERS]
        named = {f"d{i}": each for i, each in enumerate(self.outputs)}
        return named | {f"a{i}": each for i, each in enumerate(a) if hasattr(each, "source")}

    @property
    def targets(self) -> list[Expr]:
        """The pointers, or tensor maps, through which it may write global memory."""
        return [item(self._args, position) for position in self._form.targets]

    @property
    def is_multicast(self) -> bool:
        return self._form.opcode.startswith("multimem")

    def effects(self, box_bytes: Mapping[int, int | None]) -> list[Effect]:
        """``box_bytes`` has the size of a box for each tensor map that the host encodes."""
        form = self._form
        if form.kind is None or (form.kind is Kind.LOAD and not form.modifiers & VECTORS):
            return []
        operands = {name: item(self._args, position) for name, position in form.operands.items()}
        if "try_cancel" in form.modifiers:
            operands["copied"] = _CANCEL_ANSWER_BYTES
        elif "tensor_map" in operands and not re.search("gather|im2col|override", form.opcode):
            tensor_map = pointee(operands["tensor_map"])
            if tensor_map is not None and (size := box_bytes.get(identity(tensor_map))):
                operands["copied"] = size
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


def _tile_copy(target: Expr, source: Expr, config: Any, group: frozenset[str]) -> Effect:
    operands, modifiers = {"address": target, "source": source}, {"bulk"}
    if space_of(target.source) == "global":
        modifiers.add("bulk_group")
    if "cta_mask" in config or "cta_group::1" not in group:
        modifiers.add("multicast::cluster")
    if config.get("mbar") is not None and "remote_cta_id" not in config:
        operands["mbarrier"] = config["mbar"]
        extents, bits = [axis.extent for axis in target.region], bits_of(target.source.ty)
        if bits >= 8:
            operands["copied"] = math.prod(extents) * (bits // 8)
    return Effect(Kind.ASYNC_COPY, operands, frozenset(modifiers))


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
        return [_tile_copy(tiles[0], tiles[1], config, modifiers)]
    effects = [Effect(Kind.STORE, {"address": tiles[0]})] if spaces[:1] == ["shared"] else []
    if "shared" in spaces and not name.startswith("copy"):
        # Reductions and elementwise operators in shared memory end with a barrier of their own.
        effects.append(Effect(Kind.WARP_BARRIER if call.scope.name == "warp" else Kind.FOREIGN, {}))
    return effects
