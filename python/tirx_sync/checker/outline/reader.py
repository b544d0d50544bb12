"""Read the kernels of a PrimFunc, as it stands before TVM's passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...arch import Arch
from ...compiler.device_code import starts_kernel
from . import instructions, shared_memory
from .accesses import Watch
from .definitions import Point, Scope
from .expressions import Expressions
from .instructions import Effect, Instruction
from .launch import AXES, MAX_THREADS, TAGS, Launch
from .model import JUMPS, WATCHED, Guard, Kernel, Kind, Loop, Op
from .syntax import (
    Expr,
    Stmt,
    few_trips,
    identity,
    item,
    items,
    locate,
    may_be_address,
    pointee,
    space_of,
    takes_references,
)
from .threads import Draft, If, Repeat, ops_in, settle
from .values import Symbol, Value, apply, unknown

# Expressions that are quicker to look at than to walk, for the calls that they do not have.
_LEAVES = {"IntImm", "FloatImm", "Var", "TensorLoad"}
_PAIRS = {"Add", "Sub", "Mul", "EQ", "NE", "LT", "BitwiseXor"}
_DEPENDENT = "tirx.use_programtic_dependent_launch"
_ALLOCA = "tirx.tvm_stack_alloca"
_ASSERTIONS = ("tirx.cuda.trap_when_assert_failed", "tirx.assume")


def kernels(func: tirx.PrimFunc, arch: Arch | None = None) -> Iterator[Kernel]:
    """The outline of each kernel that ``func`` launches. Use each before taking the next."""
    dependent = _DEPENDENT in map(str, func.attrs.get("tirx.kernel_launch_params", ()))
    reader = _Reader(frozenset(), dependent)
    reader.read(func.body)
    if reader.wgmma_registers:  # Only now is it known which accesses to list.
        reader = _Reader(frozenset(reader.wgmma_registers), dependent)
        reader.read(func.body)
    for launch, drafts, given in reader.launches:
        reader.expressions.launch = launch
        threads = (1 << (launch.block or MAX_THREADS)) - 1
        guards = (*(Guard.of(test()) for test in given), *launch.given)
        body = settle(drafts, threads)
        skipped = [op for op in ops_in(drafts) if op.passed_by]
        shape = launch.block, launch.cluster, launch.rank
        yield Kernel(body, threads, *shape, guards, skipped, launch.shared, arch)


class _Reader:
    """One pass over the statements. Expressions are left for whoever needs their value."""

    def __init__(self, registers: frozenset[int], dependent: bool) -> None:
        self.wgmma_registers: set[int] = set()
        self._watch = Watch(registers, dependent, self._viewed) if registers or dependent else None
        self._box_bytes: dict[int, int | None] = {}
        self.expressions = Expressions()
        self.launches: list[tuple[Launch, list[Draft], list[Callable[[], Value]]]] = []
        self._registers = self.expressions.registers
        self._global = self.expressions.writes
        self._scope = self.expressions.entry.scope
        self._position = 0
        self._drafts: list[Draft] = []
        self._on_device = False
        self._host_assertions: list[Callable[[], Value]] = []
        self._statements: dict[int, Stmt] = {}
        self._writes = 0
        self._breaks: list[Scope] = []
        self._readers: dict[str, Callable[[Stmt], None]] = {
            "SeqStmt": self._sequence,
            "Evaluate": self._evaluate,
            "BufferStore": self._store,
            "Bind": self._bind,
            "AllocBuffer": self._allocate,
            "DeclBuffer": self._declare,
            "IfThenElse": self._if,
            "For": self._for,
            "While": self._while,
            "AttrStmt": self._attribute,
            "ScopeIdDefStmt": self._indices,
            "TilePrimitiveCall": self._tile_primitive,
            "AssertStmt": lambda stmt: self._assert(stmt.condition, stmt),
            "Break": lambda stmt: self._emit(Effect(Kind.BREAK, {}), stmt),
            "Continue": lambda stmt: self._emit(Effect(Kind.CONTINUE, {}), stmt),
            "Return": lambda stmt: self._emit(Effect(Kind.EXIT, {}), stmt),
            "SBlockRealize": self._block,
        }

    def read(self, stmt: Stmt) -> None:
        self._position += 1
        self._statements[self._position] = stmt
        self._readers.get(type(stmt).__name__, self._foreign)(stmt)

    @property
    def _here(self) -> Point:
        return Point(self._position, self._scope)

    def _later(self, expr: Expr) -> Callable[[], Value]:
        return self.expressions.later(expr, self._here)

    def _assign(
        self,
        target: Expr,
        read: Callable[[], Value] | None = None,
        index: Callable[[], Value] | None = None,
    ) -> None:
        self.expressions.definitions.assign(identity(target), self._here, read, index)

    def _is_register(self, buffer: Expr | None) -> bool:
        return buffer is not None and identity(buffer) in self._registers

    def _escape(self, pointer: Expr) -> None:
        """Writes through a second name for a local buffer are not followed."""
        if (buffer := pointee(pointer)) is not None:
            self._registers.discard(identity(buffer))

    def _emit(self, effect: Effect, stmt: Stmt) -> None:
        readers = {name: self._later(expr) for name, expr in effect.operands.items()}
        op = Op(effect.kind, effect.modifiers, readers, lambda: locate(stmt), order=self._position)
        if op.kind is Kind.TMEM_LOAD:
            op.is_read_before = functools.partial(self._is_read_before, stmt, op.order)
        self._drafts.append(op)
        if effect.kind in (Kind.BREAK, Kind.EXIT):
            self._breaks.append(self._scope)
        elif effect.kind not in (Kind.LOAD, *JUMPS, *WATCHED):
            self._writes += 1

    def _accesses(self, stmt: Stmt, find: Callable[[Watch], list[Effect]]) -> None:
        if self._watch and self._on_device:
            for effect in find(self._watch):
                self._emit(effect, stmt)

    def _inside(self, scope: Scope, read: Callable[[], None]) -> list[Draft]:
        outer = self._scope, self._drafts
        self._scope, self._drafts = scope, []
        self._position += 1
        read()
        drafts, scope.end = self._drafts, self._position
        self._scope, self._drafts = outer
        return drafts

    def _choose(
        self, test: Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None
    ) -> None:
        scope = Scope(self._scope, self._position, self._later(test))
        draft = If(scope, self._inside(scope, then), [])
        if otherwise is not None:
            other = Scope(self._scope, scope.start, lambda: apply("not", scope.test))
            draft.otherwise = self._inside(other, otherwise)
        if draft.then or draft.otherwise:
            self._drafts.append(draft)

    # Control flow.

    def _sequence(self, stmt: Stmt) -> None:
        for each in items(stmt.seq):
            self.read(each)

    def _if(self, stmt: Stmt) -> None:
        self._calls_within(stmt.condition, stmt)
        other = stmt.else_case
        otherwise = None if other is None else functools.partial(self.read, other)
        self._choose(stmt.condition, functools.partial(self.read, stmt.then_case), otherwise)

    def _assert(self, condition: Expr, stmt: Stmt) -> None:
        if self._on_device:
            self._choose(condition, lambda: None, lambda: self._emit(Effect(Kind.TRAP, {}), stmt))
        else:
            self._host_assertions.append(self._later(condition))

    def _for(self, stmt: Stmt) -> None:
        if stmt.kind == tirx.ForKind.THREAD_BINDING:
            self._thread_tag(stmt, stmt.loop_var, stmt.thread_binding.thread_tag, stmt.extent)
            return
        self._accesses(stmt, lambda watch: watch.reads([stmt.min, stmt.extent]))
        first, extent = self._later(stmt.min), self._later(stmt.extent)
        step = self._later(1 if stmt.step is None else stmt.step)
        lanes = few_trips(stmt) if stmt.kind == tirx.ForKind.VECTORIZED else None
        scope = Scope(self._scope, self._position, lanes=lanes)

        @functools.cache
        def trips() -> Value:
            return apply("floordiv", extent() + step() - Value(1), step())

        def body(trip: Callable[[], Value]) -> None:
            self._assign(stmt.loop_var, lambda: first() + apply("mul", trip(), step()))
            self.read(stmt.body)

        def counter() -> Value:
            limit = trips().constant
            symbol = Symbol("counter", scope, limit=limit, loop=scope.start)
            return Value() if limit == 1 else Value.of(symbol)

        drafts = self._inside(scope, lambda: body(counter))
        if _allocates(drafts) and (count := few_trips(stmt)) is not None:
            self.expressions.definitions.forget_after(scope.start)
            for trip in range(count):
                self._position += 1
                body(functools.partial(Value, trip))
        else:
            self._repeat(stmt, scope, drafts, lambda done: apply("lt", Value(done), trips()))

    def _while(self, stmt: Stmt) -> None:
        test, scope = stmt.condition, Scope(self._scope, self._position, is_while=True)
        self._calls_within(test, stmt)
        entering, writes, breaks = self._later(test), self._writes, len(self._breaks)

        def body() -> None:
            self.read(stmt.body)
            self._position += 1
            self._calls_within(test, stmt)

        drafts = self._inside(scope, body)
        again = self.expressions.later(test, Point(scope.end + 1, scope))
        ends = [inner for end in self._breaks[breaks:] for inner in end.chain]
        ends = [inner for inner in ends if scope in inner.chain[1:]]

        @functools.cache
        def runs(done: int) -> Value:
            if done == 0:
                return entering()
            if again().constant:
                return Value(1)
            if not runs(0).decidable or any(op.kind is Kind.CONTINUE for op in ops_in(drafts)):
                return unknown(scope.start)
            later = self.expressions.definitions.after_trips(again(), scope, done)
            return later if later.decidable else unknown(scope.start)

        def polls() -> list[Value]:
            return [again(), *(end.test if end.read_test else unknown(end.start) for end in ends)]

        idle = self._writes == writes and scope not in self._breaks[breaks:]
        self._repeat(stmt, scope, drafts, runs, polls if idle else None)

    def _repeat(
        self,
        stmt: Stmt,
        scope: Scope,
        drafts: list[Draft],
        runs: Callable[[int], Value],
        polls: Callable[[], list[Value]] | None = None,
    ) -> None:
        if drafts or polls:
            self._drafts.append(
                Repeat(Loop([], runs, lambda: locate(stmt), scope.span, polls), drafts)
            )

    def _block(self, stmt: Stmt) -> None:
        block = stmt.block
        for axis, value in zip(block.iter_vars, stmt.iter_values, strict=True):
            self._assign(axis.var, self._later(value))
        self._choose(stmt.predicate, functools.partial(self.read, block.body))

    # The launch.

    def _attribute(self, stmt: Stmt) -> None:
        if stmt.attr_key == "thread_extent":
            self._thread_tag(stmt, stmt.node.var, stmt.node.thread_tag, stmt.value)
        elif starts_kernel(stmt):
            self._kernel(functools.partial(self.read, stmt.body))
        else:
            shared_memory.declare(self.expressions.launch.shared, stmt)
            self.read(stmt.body)

    def _kernel(self, read: Callable[[], None]) -> None:
        if self._on_device:
            read()
            return
        self.expressions.launch = launch = Launch()
        given = [*self._host_assertions, *filter(None, (s.read_test for s in self._scope.chain))]
        outer, self._drafts, self._on_device = self._drafts, [], True
        read()
        self.launches.append((launch, self._drafts, given))
        self._drafts, self._on_device = outer, False

    def _index(self, var: Expr, binding: int, axis: int, extent: Expr | None) -> None:
        launch = self.expressions.launch
        if extent is not None:
            launch.declared[binding, axis] = self._later(extent)
        self._assign(var, lambda: launch.index(binding, axis))

    def _thread_tag(self, stmt: Stmt, var: Expr, tag: str, extent: Expr) -> None:
        def read() -> None:
            stem, _, axis = tag.partition(".")
            if stem in TAGS:
                self._index(var, TAGS[stem], AXES.index(axis), extent)
            else:
                self._assign(var)
            self.read(stmt.body)

        self._kernel(read)

    def _indices(self, stmt: Stmt) -> None:
        indices = getattr(stmt, "def")
        for axis, var in enumerate(indices.def_ids):
            extent = None if indices.extents is None else indices.extents[axis]
            self._index(var, int(indices.scope), axis, extent)

    # Storage.

    def _bind(self, stmt: Stmt) -> None:
        value = stmt.value
        self._calls_within(value, stmt)
        self._assign(stmt.var, self._later(value))
        self._escape(value)
        if may_be_address(value) and getattr(getattr(value, "op", None), "name", "") != _ALLOCA:
            self._global.derive(stmt.var, value)

    def _allocate(self, stmt: Stmt) -> None:
        buffer = stmt.buffer
        self.expressions.declarations[identity(buffer)] = (None, self._here)
        shared_memory.allocate(self.expressions.launch.shared, stmt)
        if buffer.ty.storage_scope == "local":
            self._registers.add(identity(buffer))
        elif "tirx.volatile" in stmt.annotations:
            self.expressions.volatile.add(identity(buffer))

    def _declare(self, stmt: Stmt) -> None:
        self.expressions.declarations[identity(stmt.buffer)] = (stmt.data, self._here)
        self._escape(stmt.data)
        if stmt.data is not None:
            self._global.derive(stmt.buffer, stmt.data)

    def _write(self, buffer: Expr, element: Expr, read: Callable[[], Value] | None) -> None:
        """Record a write to the local ``buffer``: at the indices of ``element``, or anywhere."""
        point = self._here
        index = None if element is None else lambda: self.expressions.index(element.indices, point)
        self._assign(buffer, read, index)

    def _store(self, stmt: Stmt) -> None:
        buffer, value = stmt.buffer, stmt.value
        self._calls_within(value, stmt)
        self._accesses(stmt, lambda watch: watch.reads(stmt.indices))
        self._accesses(stmt, lambda watch: watch.element(buffer, stmt, Kind.REGISTER_WRITE))
        if self._is_register(buffer):
            self._write(buffer, stmt, self._later(value))
            return
        self._global.store(stmt)
        if self.expressions.volatile and self._root(buffer) in self.expressions.volatile:
            self._emit(Effect(Kind.STRONG, {}), stmt)
        elif effect := instructions.store(stmt, self._scope.lanes):
            self._emit(effect, stmt)
        elif space_of(buffer) != "local":
            self._writes += 1

    def _is_read_before(self, load: Stmt, position: int, later: Op | None) -> bool:
        if later and later.order <= position:
            return True  # It comes on a later trip of a loop, or it is the kernel's end.
        call = load.value if isinstance(load, tirx.Evaluate) else load
        results = {self._root(call.args[0].source)}
        last = later.order if later else self._position
        between = map(self._statements.get, range(position + 1, last + 1))
        simple = (tirx.Evaluate, tirx.BufferStore, tirx.Bind, tirx.TilePrimitiveCall)
        return any(results & self._locals_in(s) for s in between if isinstance(s, simple))

    def _locals_in(self, node: Any) -> set[int]:
        """The variables in ``node``, with each view replaced by the buffer that it views."""
        found: list[Expr] = []
        tvm_ffi.structural_walk(node, (tvm.ir.Var, found.append))
        return {self._root(var) for var in found}

    def _root(self, buffer: Expr) -> int:
        return identity(self._viewed(buffer))

    def _viewed(self, buffer: Expr) -> Expr:
        inner = pointee(self.expressions.data_of(buffer))
        return buffer if inner is None else self._viewed(inner)

    # Calls.

    def _evaluate(self, stmt: Stmt) -> None:
        call = stmt.value
        name = getattr(call.op, "name", None) if type(call).__name__ == "Call" else ""
        if name is None:
            self._foreign(stmt)
        elif not self._watch and instructions.only_computes(name):
            output = item(call.args, 0)
            self._write(output.source, output, functools.partial(self._result, call, self._here))
        elif instruction := Instruction.of(name, call):
            if instruction.predicate is None:
                self._instruction(instruction, stmt)
            else:
                self._choose(instruction.predicate, lambda: self._instruction(instruction, stmt))
        elif name in _ASSERTIONS:
            self._assert(call.args[0], stmt)
        elif name.endswith("encode_matrix_descriptor"):
            self._descriptor(*call.args[:2])
        else:
            self._calls_within(call, stmt)
            if name and name not in instructions.HELPERS:
                self._helper(name, call, stmt)

    def _result(self, call: Expr, point: Point) -> Value:
        instruction = Instruction.of(call.op.name, call)
        if instruction is None or instruction.predicate is not None:
            return unknown(point.loop)
        return instruction.result(self.expressions, point, 0)

    def _instruction(self, instruction: Instruction, stmt: Stmt) -> None:
        self._accesses(stmt, lambda watch: watch.instruction(instruction))
        for effect in instruction.effects(self._box_bytes):
            if effect.kind is Kind.WGMMA:
                for name, register in instruction.registers.items():
                    self.wgmma_registers.add(self._root(register.source))
                    effect.operands[name] = tirx.address_of(register) if self._watch else 0
            self._emit(effect, stmt)
        for target in instruction.targets:
            if instruction.is_multicast:  # Any argument may be this GPU's own copy.
                self._global.anywhere()
            self._global.through(target)
        outputs, point = instruction.outputs, self._here
        if len(outputs) > 4:
            buffers = [output.source for output in outputs]
            for buffer in dict(zip(map(identity, buffers), buffers, strict=True)).values():
                self._write(buffer, None, None)
            return
        for number, output in enumerate(outputs):
            read = functools.partial(instruction.result, self.expressions, point, number)
            self._write(output.source, output, read)

    def _descriptor(self, descriptor: Expr, matrix: Expr) -> None:
        """A matrix descriptor stands for the address of its matrix."""
        if (buffer := pointee(descriptor)) is None:
            return
        if descriptor.op.name == "tirx.address_of":
            self._write(buffer, descriptor.args[0], self._later(matrix))
        elif descriptor.op.name == "tirx.buffer_data":
            self._assign(buffer, self._later(matrix), Value)
        else:
            self._write(buffer, None, None)

    def _calls_within(self, expr: Expr, stmt: Stmt) -> None:
        self._accesses(stmt, lambda watch: watch.reads([expr]))
        kind = type(expr).__name__
        if kind in _LEAVES or (
            kind in _PAIRS and {type(expr.a).__name__, type(expr.b).__name__} <= _LEAVES
        ):
            return
        calls: list[Expr] = []
        tvm_ffi.structural_walk(expr, (tvm.ir.Call, calls.append))
        for call in calls:
            if (name := getattr(call.op, "name", None)) is None:
                self._foreign(stmt)
            elif name in instructions.HELPERS:
                self._helper(name, call, stmt)

    def _helper(self, name: str, call: Expr, stmt: Stmt) -> None:
        args = items(call.args)
        for effect in instructions.helper(name, args):
            self._emit(effect, stmt)
        by_reference = args[:1] if name == "tirx.cuda.wait_until" else []
        if name == "tirx.cuda.func_call" and takes_references(str(args[-1].value)):
            by_reference = args
        for arg in by_reference:
            if type(arg).__name__ == "TensorLoad":
                self._write(arg.source, arg, None)
        if instructions.callee(args) == "runtime.cuTensorMapEncodeTiled":
            again = (tensor_map := identity(args[1])) in self._box_bytes
            self._box_bytes[tensor_map] = None if again else instructions.encoded_box_bytes(args)
        instructions.record_writes(name, args, self._global, by_reference)
        for buffer in map(pointee, args):
            if self._is_register(buffer):
                self._write(buffer, None, None)
            elif buffer is not None:
                self._writes += 1

    def _tile_primitive(self, stmt: Stmt) -> None:
        self._accesses(stmt, lambda watch: watch.regions(instructions.regions(stmt)))
        for effect in instructions.tile_primitive(stmt):
            self._emit(effect, stmt)
        self._writes += 1
        if (result := next(instructions.regions(stmt), None)) is not None:
            self._global.through(result)
        for region in instructions.regions(stmt):
            if self._is_register(region.source):
                self._write(region.source, None, None)

    def _foreign(self, stmt: Stmt) -> None:
        self._emit(instructions.UNSEEN, stmt)
        self._global.anywhere()


def _allocates(drafts: list[Draft]) -> bool:
    kinds = {op.kind for op in ops_in(drafts)}
    return bool(kinds & {Kind.ALLOC, Kind.DEALLOC}) and not kinds & {Kind.BREAK, Kind.CONTINUE}
