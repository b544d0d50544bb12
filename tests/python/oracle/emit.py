"""A program as PTX. Line ``n + 1`` of the file "program" is ``program.code[n]``."""

from __future__ import annotations

from collections import defaultdict

from .program import CLUSTER_BARRIERS, CTA_BARRIERS, Address, Instruction, Program, lanes_by_warp

MEMORY_BYTES = 1024  # Of global memory, and of each CTA's shared memory.

_HEADER = """.version 8.7
.target sm_90a
.address_size 64
.file 1 "program"
.file 2 "harness"
.visible .entry launch(.param .u64 memory, .param .u64 log) {
.reg .pred %p, %q;
.reg .b32 %r<4>, %s, %b, %t, %me, %lane, %bit, %shared;
.reg .b64 %d<4>, %a, %v, %last, %memory, %log, %row;
.loc 2 1 0
ld.param.u64 %memory, [memory];
ld.param.u64 %log, [log];
mov.u32 %lane, %laneid;
shl.b32 %bit, 1, %lane;
mov.u32 %me, %ctaid.x;
mov.u32 %t, %tid.x;"""


def registers(program: Program) -> list[str]:
    """The program's registers. Each row of the log starts with their final values."""
    named = (name for each in program.code for name in (each.register, each.value, each.other))
    return sorted({name for name in named if name and isinstance(name, str)})


class Kernel:
    """The PTX of one launch. Each thread appends what it reads to its ``row`` words of the log."""

    def __init__(self, program: Program, launch: int, row: int) -> None:
        self._program, self._index, self._launch = program, launch, program.launches[launch]
        self._code = {n: e for n, e in enumerate(program.code) if e.threads[0].launch == launch}
        self._registers = registers(program)
        self._labels = 0
        self._text = [_HEADER, *(f".reg .b32 %_{r}; mov.b32 %_{r}, 0;" for r in self._registers)]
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
        if all(address.cta is None for address in named):
            return
        self._text += [
            f".shared .align 16 .b8 shared[{MEMORY_BYTES}];",
            "mov.u32 %shared, shared;",
            "setp.ge.u32 %p, %t, 32; @%p bra Ready;",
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

    def _paths(self, body: tuple[tuple[int, int, int | None], ...]) -> None:
        classes = [2**32 - 1]
        for _, mask, _ in body:
            classes = [part for lanes in classes for part in (lanes & mask, lanes & ~mask) if part]
        for lanes in classes:
            if steps := [step for step in body if step[1] & lanes]:
                self._select(lanes)
                self._text.append(f"@!%p bra {(skip := self._label())};")
                for step in steps:
                    self._step(*step, path=skip)
                self._exit()
                self._text.append(f"{skip}:")
        self._text.append("exit;")

    def _lockstep(self, body: tuple[tuple[int, int, int | None], ...]) -> None:
        live = 2**32 - 1
        for at, (line, mask, cta) in enumerate(body):
            op, needed = self._code[line].op, 0
            for _, later, _ in body[at:]:
                needed |= later
            if needed != live and (at == 0 or op in CTA_BARRIERS + CLUSTER_BARRIERS):
                self._select(live := needed)
                self._exit("@!%p ")
            if mask == live:
                self._step(line, mask, cta)
                continue
            self._select(mask)
            if self._program.layout == "predicates" and op not in ("poll", "mbarrier.wait"):
                self._step(line, mask, cta, guard="@%p ")
            else:
                self._text.append(f"@!%p bra {(skip := self._label())};")
                self._step(line, mask, cta)
                self._text.append(f"{skip}:")
        self._exit()

    def _step(self, line: int, mask: int, cta: int | None, guard: str = "", path: str = "") -> None:
        each = self._code[line]
        self._text.append(f".loc 1 {line + 1} 0")
        if each.source:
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
        if address.alias:
            raise NotImplementedError("the simulator has no virtual aliases")
        if address.cta is None:
            out += [f"mad.wide.u32 %a, %lane, {stride}, %memory"] if stride else []
            return "global", f"[{'%a' if stride else '%memory'}+{address.offset}]"
        base = "%shared"
        if stride:
            out.append(f"mad.lo.u32 {into}, %lane, {stride}, {base}")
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
        if kind == "poll":
            loop = self._label()
            return [
                *out,
                "mov.b64 %last, -1",
                f"{loop}:",
                f"{opcode} {data}, {at}",
                f"cvt.u64.u{bits} %v, {data}",
                "setp.ne.u64 %q, %v, %last",
                "@%q st.global.b64 [%log], %v",
                "@%q add.u64 %log, %log, 8",
                "mov.b64 %last, %v",
                f"and.b64 %v, %v, {each.other}",
                f"setp.lt.u64 %q, %v, {each.value}",
                f"@%q bra {loop}",
            ]
        if kind != "ld":
            out += [f"mov.b{bits} {name}, {_operand(each.value)}" for name in names]
            out += [f"shl.b{bits} {data}, {data}, %lane"] if each.by_lane else []
        if kind in ("st", "red"):
            return [*out, f"{opcode} {at}, {data}"]
        operands = [data, at] + [_operand(each.other)] * (operation == "cas")
        out.append(f"{opcode} {', '.join(operands + [data] * (kind == 'atom'))}")
        if each.register:
            return [*out, f"mov.b32 %_{each.register}, {data}"]
        out += [f"st.global.b{bits} [%log+{8 * n}], {name}" for n, name in enumerate(names)]
        return [*out, f"add.u64 %log, %log, {8 * each.vector}"]

    def _copy(self, each: Instruction, cta: int | None) -> list[str]:
        out: list[str] = []
        _, to = self._address(out, each.address, cta, each.stride)
        from_space, source = self._address(out, each.source, cta, each.stride, "%t")
        operands = f"{to}, {source}, {each.size}"
        if each.op == "cp.async":
            return [*out, f"cp.async.ca.shared.global {operands}"]
        if not each.mbarrier:
            return [*out, f"cp.async.bulk.global.shared::cta.bulk_group {operands}"]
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
        suffix = f"{each.sem}.{each.scope}.{space}.b64"
        if each.op == "mbarrier.arrive":
            return [*out, f"mbarrier.arrive.{suffix} _, {at}"]
        wait, loop = f"mbarrier.try_wait.parity.{suffix} %q, {at}, {each.value % 2}", self._label()
        return [f"{loop}:", wait, f"@!%q bra {loop}"]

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
