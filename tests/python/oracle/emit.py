"""A program as PTX. Line ``n + 1`` of the file "program" is ``program.code[n]``."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .program import (
    CLUSTER_BARRIERS,
    CTA_BARRIERS,
    MEMORY_BYTES,
    MULTICAST,
    TENSOR_COLUMNS,
    TINT,
    Address,
    Instruction,
    Program,
    lanes_by_warp,
)

Step = tuple[int, int, int | None]  # A line, its lanes, and their CTA if that matters.

_ALL_LANES = 2**32 - 1
_BARRIERS = CTA_BARRIERS + CLUSTER_BARRIERS
_WHOLE_WARP = (*_BARRIERS, "wgmma", "tcgen05.ld", "tcgen05.st", "tcgen05.wait", "tcgen05.dealloc")
_WHOLE_WARP += ("tcgen05.fence",)
_ACCUMULATORS = "{%f0, %f1, %f2, %f3}"
_MMA_128_BY_8 = 1 << 4 | 1 << 17 | 8 << 24
# Every stride of the descriptor is zero, so that all rows of a tile are in its first 128 bytes.
_MATRIX = {
    "wgmma": [
        "wgmma.fence.sync.aligned",
        f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {_ACCUMULATORS},"
        " %tile, %tile, 1, 1, 1, 0, 0",
    ],
    "tcgen05.ld": ["tcgen05.ld.sync.aligned.32x32b.x1.b32 {%cell}, [%quarter+COLUMN]"],
    "tcgen05.st": ["tcgen05.st.sync.aligned.32x32b.x1.b32 [%quarter+COLUMN], {%lane}"],
    "tcgen05.cp": ["tcgen05.cp.cta_group::1.128x128b [%tmem+COLUMN], %tile"],
    "tcgen05.mma": [
        f"tcgen05.mma.cta_group::1.kind::f16 [%tmem+COLUMN], %tile, %tile, {_MMA_128_BY_8}, 1"
    ],
    "tcgen05.dealloc": [f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 %tmem, {TENSOR_COLUMNS}"],
}

_HEADER = """.version 8.7
.target ARCH
.address_size 64
.file 1 "program"
.file 2 "harness"
.visible .entry launch(.param .u64 memory, .param .u64 logPOINTERS) {
.reg .pred %p, %q;
.reg .b32 %r<4>, %s, %b, %t, %me, %lane, %bit, %shared, %round, %shift;
.reg .b64 %d<4>, %a, %v, %last, %memory, %log, %row;
.loc 2 1 0
ld.param.u64 %memory, [memory];
ld.param.u64 %log, [log];
mov.u32 %lane, %laneid;
shl.b32 %bit, 1, %lane;
mov.u32 %me, %ctaid.x;
mov.u32 %t, %tid.x;"""


def arch(program: Program) -> str:
    return "sm_100a" if any(each.op.startswith("tcgen05") for each in program.code) else "sm_90a"


def registers(program: Program) -> list[str]:
    """The program's registers. Each row of the log starts with their final values."""
    named = (name for each in program.code for name in (each.register, each.value, each.other))
    return sorted({name for name in named if name and isinstance(name, str)})


class Kernel:
    """The PTX of one launch. Each thread appends what it reads to its ``row`` words of the log.

    A poll logs each change of value, or without ``logs_attempts`` only the one that ends it.
    With ``flags_apart``, the flags in global memory are in an array of their own.
    """

    def __init__(
        self, program: Program, launch: int, row: int, logs_attempts: bool, flags_apart: bool
    ) -> None:
        self._program, self._index, self._launch = program, launch, program.launches[launch]
        self._code = {n: e for n, e in enumerate(program.code) if e.threads[0].launch == launch}
        self._registers = registers(program)
        self._labels, self._logs_attempts, self._arch = 0, logs_attempts, arch(program)
        pointers = [MULTICAST, *(f"replica{n}" for n in range(program.gpus))] * program.replicated
        pointers += ["flags"] * flags_apart
        self._flags = "flags" if flags_apart else "memory"
        parameters = "".join(f", .param .u64 {name}" for name in pointers)
        self._text = [_HEADER.replace("ARCH", self._arch).replace("POINTERS", parameters)]
        self._text += [f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}];" for name in pointers]
        self._text += [f".reg .b32 %_{r}; mov.b32 %_{r}, 0;" for r in self._registers]
        self._text += [
            f"mad.lo.u32 %me, %me, {32 * self._launch.warps}, %t;",
            f"mad.wide.u32 %row, %me, {8 * row}, %log;",
            f"add.u64 %log, %row, {8 * len(self._registers)};",
            "shr.u32 %me, %me, 5;",
        ]
        self._set_up_shared_memory()
        self._dispatch()
        self.text = "\n".join([*self._text, "}"])

    def _label(self) -> str:
        self._labels += 1
        return f"L{self._labels}"

    def _set_up_shared_memory(self) -> None:
        """Stands for the initial write (8.2.6): it precedes the whole program, in every proxy."""
        named = [a for e in self._code.values() for a in (e.address, e.source, e.mbarrier) if a]
        matrices = self._program.layout == "warps"
        if not matrices and all(address.cta is None for address in named):
            return
        tensor = self._arch == "sm_100a"
        alloc = f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [slot], {TENSOR_COLUMNS};"
        self._text += [
            f".shared .align 16 .b8 shared[{MEMORY_BYTES}];",
            "mov.u32 %shared, shared;",
            "setp.ge.u32 %p, %t, 32; @%p bra Ready;",
            f".shared .b32 slot; {alloc}" * tensor,
            "mad.lo.u32 %s, %lane, 16, %shared; mov.b32 %r0, 0;",
            *(
                f"st.shared.v4.b32 [%s+{offset}], {{%r0, %r0, %r0, %r0}};"
                for offset in range(0, MEMORY_BYTES, 512)
            ),
            "bar.warp.sync -1; setp.eq.u32 %p, %t, 0;",
            "mov.u32 %b, %ctaid.x;",
            *(
                f"setp.eq.and.u32 %q, %b, {mbarrier.cta}, %p;"
                f" @%q mbarrier.init.shared.b64 [%shared+{mbarrier.offset}], {count};"
                for (launch, mbarrier, phase), count in self._program.arrivals.items()
                if (launch, phase) == (self._index, 0)
            ),
            "fence.mbarrier_init.release.cluster; fence.proxy.async;",
            "Ready: barrier.cluster.arrive; barrier.cluster.wait;",
        ]
        self._text += [
            ".reg .b32 %tmem, %quarter, %cell; .reg .b64 %tile; .reg .f32 %f<4>;",
            "bfe.u32 %s, %shared, 4, 14; cvt.u64.u32 %tile, %s;",
        ] * matrices
        self._text += [
            f"or.b64 %tile, %tile, {1 << 46}; ld.shared.b32 %tmem, [slot];",
            "and.b32 %quarter, %t, 96; mad.lo.u32 %quarter, %quarter, 65536, %tmem;",
        ] * tensor

    def _dispatch(self) -> None:
        """Warps that run the same lines on the same lanes, in like CTAs, share one body."""
        steps = defaultdict(list)
        for line, each in self._code.items():
            shared = any(
                a and a.cta is not None for a in (each.address, each.source, each.mbarrier)
            )
            for warp, mask in lanes_by_warp(each.threads).items():
                cta = warp.cta if shared or each.op in CTA_BARRIERS else None
                steps[warp.cta * self._launch.warps + warp.warp].append((line, mask, cta))
        bodies = defaultdict(list)
        for warp, body in steps.items():
            bodies[tuple(body)].append(warp)
        for number, warps in enumerate(bodies.values()):
            warps.sort()
            firsts = [warp for warp in warps if warp - 1 not in warps]
            lasts = [warp for warp in warps if warp + 1 not in warps]
            for first, last in zip(firsts, lasts, strict=True):
                self._text.append(
                    f"sub.u32 %t, %me, {first}; setp.le.u32 %p, %t, {last - first};"
                    f" @%p bra Body{number};"
                )
        self._text.append("exit;")
        for number, body in enumerate(bodies):
            self._text.append(f"Body{number}:")
            (self._paths if self._program.layout == "paths" else self._lockstep)(body)

    def _select(self, mask: int) -> None:
        self._text.append(f"and.b32 %t, %bit, {mask}; setp.ne.u32 %p, %t, 0;")

    def _exit(self, guard: str = "") -> None:
        for slot, name in enumerate(self._registers):
            self._text.append(f"{guard}st.global.b32 [%row+{8 * slot}], %_{name};")
        self._text.append(f"{guard}exit;")

    def _loops(self, steps: Iterable[Step]) -> Iterator[list[Step]]:
        """Divides the steps into runs, and puts a loop around each that has several rounds."""
        for rounds, run in itertools.groupby(steps, lambda step: self._code[step[0]].rounds):
            if rounds == 1:
                yield list(run)
                continue
            self._text.append(f"mov.u32 %round, 0; {(again := self._label())}:")
            self._text.append("shl.b32 %shift, %round, 3;")
            yield list(run)
            self._text.append(f"add.u32 %round, %round, 1; setp.lt.u32 %q, %round, {rounds};")
            self._text.append(f"@%q bra {again};")

    def _paths(self, body: tuple[Step, ...]) -> None:
        classes = [_ALL_LANES]
        for _, mask, _ in body:
            classes = [part for lanes in classes for part in (lanes & mask, lanes & ~mask) if part]
        for lanes in classes:
            if steps := [step for step in body if step[1] & lanes]:
                self._select(lanes)
                self._text.append(f"@!%p bra {(skip := self._label())};")
                for step in itertools.chain.from_iterable(self._loops(steps)):
                    self._step(*step, path=skip)
                self._exit()
                self._text.append(f"{skip}:")
        self._text.append("exit;")

    def _lockstep(self, body: tuple[Step, ...]) -> None:
        live, by_warp, later = _ALL_LANES, self._program.layout == "warps", 0
        needed = {line: (later := later | mask) for line, mask, _ in reversed(body)}
        for run in self._loops(body):
            for line, mask, cta in run:
                op, looped = self._code[line].op, self._code[line].rounds > 1
                staying = needed[run[0][0] if looped else line]
                if staying != live and not by_warp and (line == body[0][0] or op in _BARRIERS):
                    self._select(live := staying)
                    self._exit("@!%p ")
                if by_warp and op.startswith(_WHOLE_WARP):
                    self._text.append("bar.warp.sync -1;")
                    self._step(line, mask, cta)
                    self._text.append("bar.warp.sync -1;")
                elif mask == live:
                    self._step(line, mask, cta)
                elif self._program.layout == "predicates" and op not in ("poll", "mbarrier.wait"):
                    self._select(mask)
                    self._step(line, mask, cta, guard="@%p ")
                else:
                    self._select(mask)
                    self._text.append(f"@!%p bra {(skip := self._label())};")
                    self._step(line, mask, cta)
                    self._text.append(f"{skip}:")
        self._text += ["bar.warp.sync -1;"] * by_warp
        self._exit()

    def _step(self, line: int, mask: int, cta: int | None, guard: str = "", path: str = "") -> None:
        each = self._code[line]
        self._text.append(f".loc 1 {line + 1} 0")
        if each.op in _MATRIX:
            statements = [text.replace("COLUMN", str(each.value)) for text in _MATRIX[each.op]]
        elif each.source:
            statements = self._copy(each, cta)
        elif each.address:
            statements = self._access(each, cta)
        elif each.mbarrier:
            statements = self._mbarrier(each, cta)
        else:
            statements = [self._simple(each, mask, cta, path)]
        self._text += [f"{guard}{text}" + ";" * (text[-1] != ":") for text in statements]

    def _address(
        self, out: list[str], address: Address, cta: int | None, stride: int = 0, into: str = "%s"
    ) -> tuple[str, str]:
        """The state space and the operand. What computes the operand goes to ``out``."""
        if address.alias not in ("", MULTICAST):
            raise NotImplementedError("the simulator has no virtual aliases")
        if address.cta is None:
            replica, offset = divmod(address.offset, MEMORY_BYTES)
            array = address.alias or (self._flags if address.is_flag else "memory")
            base = f"%replica{replica - 1}" if replica else f"%{array}"
            out += [f"mad.wide.s32 %a, %lane, {stride}, {base}"] if stride else []
            return "global", f"[{'%a' if stride else base}+{offset}]"
        base = "%shared"
        if stride:
            out.append(f"mad.lo.s32 {into}, %lane, {stride}, {base}")
            base = into
        if address.cta == cta:
            return "shared::cta", f"[{base}+{address.offset}]"
        out.append(f"mapa.shared::cluster.u32 {into}, {base}, {address.cta % self._launch.cluster}")
        return "shared::cluster", f"[{into}+{address.offset}]"

    def _access(self, each: Instruction, cta: int | None) -> list[str]:
        if each.proxy != "generic":
            raise NotImplementedError(f"the simulator has no {each.proxy} proxy")
        if each.op == "red.add" and each.sem == "acq_rel":
            raise NotImplementedError("PTX has no red that acquires")
        out: list[str] = []
        space, at = self._address(out, each.address, cta, each.stride)
        kind, _, operation = each.op.partition(".")
        if kind == "mbarrier":
            return [*out, f"mbarrier.init.{space}.b64 {at}, 1", f"mbarrier.inval.{space}.b64 {at}"]
        bank, bits = ("%d", 64) if each.size == 8 else ("%r", 32)
        names = [f"{bank}{element}" for element in range(each.vector)]
        data = f"{{{', '.join(names)}}}" if each.vector > 1 else names[0]
        vector = f"v{each.vector}" if each.vector > 1 else ""
        type_ = f"{'b' if operation in ('exch', 'cas') else 'u'}{8 * each.size}"
        parts = ["ld" if kind == "poll" else kind, each.sem, each.scope, space, operation, vector]
        opcode = ".".join([*filter(None, parts), type_])
        if each.address.alias:
            opcode = f"multimem.{opcode}".replace("multimem.ld", "multimem.ld_reduce.add")
        if kind == "poll":
            return out + self._poll(each, f"{opcode} {data}, {at}", data, bits)
        if kind != "ld":
            out += [f"mov.b{bits} {name}, {_operand(each.value)}" for name in names]
            out += [f"shl.b{bits} {data}, {data}, %lane"] if each.by_lane else []
            if each.rounds > 1 and each.address.is_flag:
                out.append(f"shl.b{bits} {data}, {data}, %shift")
            elif each.rounds > 1:
                tint = "%v" if bits == 64 else "%t"
                out.append(f"cvt.u{bits}.u32 {tint}, %round")
                out.append(f"mul.lo.u{bits} {tint}, {tint}, {TINT % 2**bits}")
                out += [f"xor.b{bits} {name}, {name}, {tint}" for name in names]
        if kind in ("st", "red"):
            return [*out, f"{opcode} {at}, {data}"]
        operands = [data, at] + [_operand(each.other)] * (operation == "cas")
        out.append(f"{opcode} {', '.join(operands + [data] * (kind == 'atom'))}")
        if each.register:
            return [*out, f"mov.b32 %_{each.register}, {data}"]
        out += [f"st.global.b{bits} [%log+{8 * n}], {name}" for n, name in enumerate(names)]
        return [*out, f"add.u64 %log, %log, {8 * each.vector}"]

    def _poll(self, each: Instruction, load: str, data: str, bits: int) -> list[str]:
        loop, keep = self._label(), ["st.global.b64 [%log], %v", "add.u64 %log, %log, 8"]
        widen = f"cvt.u64.u{bits} %v, {data}"
        before, attempt, after = [], [], [widen, *keep]
        if each.register:
            after = [f"mov.b32 %_{each.register}, {data}"]
        elif self._logs_attempts:
            attempt = ["setp.ne.u64 %q, %v, %last", *(f"@%q {text}" for text in keep)]
            before, attempt, after = ["mov.b64 %last, -1"], [*attempt, "mov.b64 %last, %v"], []
        test = ["shr.u64 %v, %v, %shift"] * (each.rounds > 1)
        test += [f"and.b64 %v, %v, {each.other}", f"setp.lt.u64 %q, %v, {each.value}"]
        return [*before, f"{loop}:", load, widen, *attempt, *test, f"@%q bra {loop}", *after]

    def _copy(self, each: Instruction, cta: int | None) -> list[str]:
        out: list[str] = []
        _, to = self._address(out, each.address, cta, each.stride)
        from_space, source = self._address(out, each.source, cta, each.stride, "%t")
        operands = f"{to}, {source}, {each.size}"
        if each.op == "cp.async":
            return [*out, f"cp.async.ca.shared.global {operands}"]
        if not each.mbarrier:
            operation = ".add.u32" * ("reduce" in each.op)
            return [*out, f"{each.op}.global.shared::cta.bulk_group{operation} {operands}"]
        for part in each.destinations(self._launch.cluster):
            space, mbarrier = self._address(out, part.mbarrier, cta, into="%b")
            out.append(f"mbarrier.expect_tx.relaxed.cluster.{space}.b64 {mbarrier}, {each.size}")
        _, mbarrier = self._address(out, each.mbarrier, cta, into="%b")
        opcode = f"cp.async.bulk.shared::cluster.{from_space}.mbarrier::complete_tx::bytes"
        if each.other:
            return [*out, f"{opcode}.multicast::cluster {operands}, {mbarrier}, {each.other}"]
        return [*out, f"{opcode} {operands}, {mbarrier}"]

    def _mbarrier(self, each: Instruction, cta: int | None) -> list[str]:
        out: list[str] = []
        space, at = self._address(out, each.mbarrier, cta)
        if each.op == "cp.async.mbarrier.arrive":
            return [f"cp.async.mbarrier.arrive.noinc.{space}.b64 {at}"]
        if each.op == "tcgen05.commit":
            return [f"{each.op}.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 {at}"]
        suffix = f"{each.sem}.{each.scope}.{space}.b64"
        if each.op == "mbarrier.arrive":
            return [*out, f"mbarrier.arrive.{suffix} _, {at}"]
        loop, parity = self._label(), "%t" if each.rounds > 1 else each.value % 2
        wait = f"mbarrier.try_wait.parity.{suffix} %q, {at}, {parity}"
        return ["and.b32 %t, %round, 1"] * (each.rounds > 1) + [
            f"{loop}:",
            wait,
            f"@!%q bra {loop}",
        ]

    def _simple(self, each: Instruction, mask: int, cta: int | None, path: str) -> str:
        a, b = _operand(each.value), _operand(each.other)
        if each.op in CTA_BARRIERS and isinstance(each.value, str):
            raise NotImplementedError("the count of a barrier that a register names is not known")
        if each.op in CTA_BARRIERS and each.value != 0:
            warps = {
                thread.warp
                for other in self._code.values()
                if other.op in CTA_BARRIERS and other.value == each.value
                for thread in other.threads
                if thread.cta == cta
            }
            return f"{each.op} {a}, {32 * len(warps)}"
        if each.op.startswith(("wgmma", "tcgen05.wait")):
            return f"{each.op}.sync.aligned" + f" {a}" * ("wait_group" in each.op)
        if each.op in CTA_BARRIERS or "wait_group" in each.op:
            return f"{each.op} {a}"
        match each.op:
            case "bar.warp.sync":
                return f"bar.warp.sync {mask}"
            case "add":
                return f"add.u32 %_{each.register}, {a}, {b}"
            case "beq" | "bne":
                return f"setp.{each.op[1:]}.u32 %q, {a}, {b}; @%q bra {path}_{each.label}"
            case "label":
                return f"{path}_{each.label}:"
        proxy = each.proxy if each.op == "fence.proxy" else ""
        return ".".join(filter(None, [each.op, proxy, each.sem, each.scope]))


def _operand(operand: int | str) -> str:
    return f"%_{operand}" if isinstance(operand, str) else str(operand)
