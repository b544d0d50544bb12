"""wgmma: every type on edge values, and every N, swizzle and transpose on ordinary ones.

Shared memory is filled with random elements, so a case needs no knowledge of any layout.
"""

import functools
import itertools
from typing import NamedTuple

from .float_bits import bits_of, factors_and_sums, metadata
from .harness import expand
from .mma_cases import SPREADS, kernel, load_registers, store_registers, vector

_FLOATS = expand("<f16|f32>.<f16.f16|e4m3.e4m3|e4m3.e5m2|e5m2.e4m3|e5m2.e5m2>")
_FLOATS += ["f32.bf16.bf16", "f32.tf32.tf32"]
_INTEGERS = expand("<|satfinite.>s32.<s8|u8>.<s8|u8>")
_BITS = "s32.b1.b1.and.popc"
_LIMITS = (
    ("low", "low", "least"),
    ("low", "low", "tiny"),
    ("low", "high", "near"),
    ("low", "low", "huge"),
    ("high", "high", "huge"),
    ("high", "high", "least"),
)
_ANY = ("any", "any", "any"), ("any", "near", "zeros"), ("tiny", "wide", "any")


class Layout(NamedTuple):
    """The fields of a matrix descriptor, in bytes."""

    swizzle: int = 0
    leading: int = 128
    stride: int = 512
    start: int = 0
    base_offset: int = 0
    transposed: bool = False

    def descriptor(self, region):
        fields = (region + self.start) // 16 | self.leading // 16 << 16 | self.stride // 16 << 32
        return fields | self.base_offset << 49 | [0, 128, 64, 32].index(self.swizzle) << 62

    def extent(self, rows, row_bytes):
        """A bound on the bytes that it reaches."""
        if not self.transposed:
            reach = rows // 8 * self.stride + row_bytes // 16 * self.leading
        elif self.swizzle:
            reach = 2 * rows // self.swizzle * self.leading + row_bytes // 16 * self.stride
        else:
            reach = rows // 8 * self.stride + row_bytes // 16 * self.leading
        return (self.start + reach + 2047) // 1024 * 1024


class Case(NamedTuple):
    """``a`` is None for registers, and ``selector`` for a dense A."""

    types: str
    n: int
    a: Layout | None
    b: Layout
    selector: int | None = None
    scales: tuple[int, int, int] = (1, 1, 1)  # Of D, A and B.
    spreads: tuple[tuple[str, str, str], ...] = (("near", "near", "near"),)

    @property
    def kinds(self):
        d, a, b = [part for part in self.types.split(".") if part[-1].isdigit()]
        return a, b, d

    @property
    def opcode(self):
        sparse = self.selector is not None
        k = (512 if sparse else 256) // bits_of(self.kinds[0])
        return f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n{self.n}k{k}.{self.types}"

    def operands(self, accumulators):
        operands = [vector("c", accumulators), "%descriptor0" if self.a else vector("a", 4)]
        operands += ["%descriptor1"] + ([] if self.selector is None else ["%e0", self.selector])
        operands += self.scales[: 1 if self.kinds[2] == "s32" else 3]
        if bits_of(self.kinds[0]) == 16:
            operands += [int(layout.transposed) for layout in (self.a, self.b) if layout]
        return ", ".join(map(str, operands))

    def name(self):
        layouts = ["/".join(str(int(x)) for x in at) if at else "regs" for at in (self.a, self.b)]
        details = *layouts, self.selector, *self.scales
        return " ".join([self.opcode.replace(".sync.aligned", ""), *map(str, details)])


def _stage(name, region, size):
    return f"""ld.param.u64 %at, [{name}]; mad.wide.u32 %at, %block, {size}, %at;
@%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [%tiles+{region}], [%at], {size}, [%full];"""


def source(case, a_size, b_size, accumulators):
    return kernel(
        "abce",
        f""".reg .b32 %tiles, %full; .reg .b64 %descriptor<2>; .reg .pred %first, %done;
        mov.u32 %tiles, tiles; add.u32 %full, %tiles, {a_size + b_size};
        setp.eq.u32 %first, %local, 0;
        @%first mbarrier.init.shared.b64 [%full], 1;
        fence.proxy.async; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%full], {a_size + b_size};""",
        _stage("a", 0, a_size),
        _stage("b", a_size, b_size),
        f"""again: mbarrier.try_wait.parity.shared.b64 %done, [%full], 0; @!%done bra again;
        cvt.u64.u32 %at, %tiles; shr.u64 %at, %at, 4;
        add.u64 %descriptor0, %at, {(case.a or case.b).descriptor(0):#x};
        add.u64 %descriptor1, %at, {case.b.descriptor(a_size):#x};""",
        load_registers("e", 1),
        load_registers("a", 4),
        load_registers("c", accumulators),
        f"""wgmma.fence.sync.aligned;
        {case.opcode} {case.operands(accumulators)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;""",
        store_registers("c", accumulators),
    )


def inputs(case):
    """The number of blocks, and A, B, C and the metadata."""
    spreads = case.spreads
    a_size = case.a.extent(64, 32) if case.a else 2048
    b_size = case.b.extent(case.n, 32 if case.selector is None else 64)
    sizes = a_size, b_size, 8 * case.n * bits_of(case.kinds[2])
    arrays = factors_and_sums(case.name(), case.kinds, sizes, spreads)
    return len(spreads), [*arrays, metadata(case.name(), 128 * len(spreads), case.kinds[0])]


def _run(case, run_ptx, _):
    blocks, arrays = inputs(case)
    a_size, b_size, c_size, _ = (array.size // blocks for array in arrays)
    ptx = source(case, a_size, b_size, c_size // 512)
    run_ptx(ptx, *arrays, grid=blocks, block=128, smem=a_size + b_size + 8)
    return arrays[2]


def _layout(swizzle, transposed, turn):
    """Strides that differ from each other, and a start at some step along K."""
    if not swizzle:
        return Layout(0, 144, 592, 16 * (turn % 5), transposed=transposed)
    period = 8 * swizzle
    if transposed:
        return Layout(swizzle, 5 * period, period, period * (turn % 2), transposed=True)
    return Layout(swizzle, 16, period * (1 + turn % 2), swizzle // 2 * (turn % 2 * (swizzle > 64)))


def _on_edge_values():
    for types, selector in itertools.product([*_FLOATS, *_INTEGERS], [None, 0]):
        yield Case(types, 32, None, Layout(), selector, spreads=SPREADS)
    for types, scales in zip(_FLOATS, itertools.cycle([(0, 1, 1), (1, -1, 1), (0, 1, -1)])):
        yield Case(types, 8, Layout(), Layout(), scales=scales, spreads=SPREADS)
    for types, selector in itertools.product(["f32.bf16.bf16", "f32.tf32.tf32"], [None, 0]):
        yield Case(types, 40, None, Layout(), selector, spreads=_LIMITS)
    for types in _FLOATS:
        yield Case(types, 48, None, Layout(), spreads=_ANY)


def _in_every_layout():
    turns = itertools.count()
    swizzles = [0, 32, 64, 128]
    halves = itertools.cycle(["f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16"])
    for selector, swizzle, across_a, across_b in itertools.product(
        [None, 1], swizzles, [False, True], [False, True]
    ):
        turn = next(turns)
        a, b = _layout(swizzles[turn // 2 % 4], across_a, turn), _layout(swizzle, across_b, turn)
        yield Case(next(halves), 8 + turn * 7 % 32 * 8, a, b, selector, (1, -1, -1))
    for types, sparse, swizzle in itertools.product(
        ["f32.tf32.tf32", "f32.e4m3.e5m2", "s32.u8.s8", _BITS], [False, True], swizzles
    ):
        turn = next(turns)
        a = None if turn % 5 == 0 else _layout(swizzle, False, turn + 1)
        selector = int("tf32" in types) if sparse else None
        if not (sparse and types == _BITS):
            yield Case(types, 16 + turn * 5 % 16 * 16, a, _layout(swizzle, False, turn), selector)


def _off_the_pattern():
    """Tiles that do not start where their swizzle pattern does."""
    for swizzle, transposed, (start, base_offset) in itertools.product(
        [32, 64, 128], [False, True], [(384, 0), (384, 3), (128, 6), (16, 0), (112, 0)]
    ):
        layout = _layout(swizzle, transposed, 0)._replace(start=start, base_offset=base_offset)
        yield Case("f32.f16.f16", 80, layout, layout)


CASES = {
    case.name(): functools.partial(_run, case)
    for case in itertools.chain(_on_edge_values(), _in_every_layout(), _off_the_pattern())
}
