"""A PTX kernel around one tcgen05 snippet, and the layouts of its operands.

The layouts are written as the ISA and CUTLASS state them: as shapes and strides.
"""

import numpy as np

LANES, COLUMNS, SHARED = 128, 512, 64 * 1024
HEADER = ".version 8.8\n.target {arch}\n.address_size 64\n"
# The code of each swizzle in a matrix descriptor. 1 stands for 128 bytes with 32-byte atoms.
_MODES = {16: 0, 32: 6, 64: 4, 128: 2, 1: 1}


def layout(shape, stride):
    """Every offset of a layout, with the first mode fastest."""
    index = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return sum(i * step for i, step in zip(index, stride, strict=True))


class Rig:
    """The tensor and shared memory of one CTA or of a pair. Both start as noise."""

    def __init__(self, run_ptx, ctas=1, arch="sm_100a"):
        self.rng = np.random.default_rng(0)
        self.tmem = self.rng.integers(0, 2**32, (ctas, LANES, COLUMNS), np.uint32)
        self.shared = self.rng.integers(0, 256, (ctas, SHARED), np.uint8)
        self.registers = self.rng.integers(0, 2**32, (ctas, LANES, 132), np.uint32)
        self._run_ptx, self._ctas, self._arch = run_ptx, ctas, arch

    def place(self, start, rows, *, span=16, mn_major=False):
        """Lay out each CTA's ``rows`` of bytes, and return their descriptor, less the tile's base.

        A row runs along K, or along M or N if ``mn_major``.
        """
        _, count, width = rows.shape
        size, height = (128, 4) if span == 1 else (span, 8)
        groups, spans = -(-count // height), -(-width // size)
        down = height * size
        across = groups * down
        offsets = layout((height, groups), (size, down))[:count, None]
        offsets = start + offsets + layout((size, spans), (1, across))[:width]
        offsets ^= (offsets >> 7 & 3) << 5 if span == 1 else (offsets >> 7 & size // 16 - 1) << 4
        self.shared[:, offsets] = rows
        leading, stride = (down, across) if mn_major and span == 16 else (across, down)
        return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | _MODES[span] << 61

    def issue(self, instruction, a=0, b=0, **options):
        """Run ``instruction`` in one thread, with descriptors %a and %b, and wait for it."""
        group = f"cta_group::{self._ctas}"
        body = f"""
            add.u64 %a, %base, {a:#x}; add.u64 %b, %base, {b:#x};
            mov.b16 %everyone, {2**self._ctas - 1}; @!%leader bra issued;
            {instruction}
            tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64
                [bar], %everyone;
            issued: mbarrier.try_wait.parity.shared.b64 %p, [bar], 0; @!%p bra issued;"""
        return self.run(body, **options)

    def run(self, body, **options):
        """Run ``body`` in four warps. It has %v0 to %v131, %tmem, and its quarter in %mine."""
        arrays = self.tmem, self.shared, self.registers
        launch = {"grid": self._ctas, "block": LANES, "smem": SHARED + 1024}
        return self._run_ptx(self._kernel(body), *arrays, **launch, **options)

    def _kernel(self, body):
        group, four = f"cta_group::{self._ctas}", "{%x0, %x1, %x2, %x3}"
        meet = """tcgen05.fence::before_thread_sync; barrier.cluster.arrive; barrier.cluster.wait;
            tcgen05.fence::after_thread_sync;"""

        def loop(label, count, code):
            return f"""mov.u32 %i, 0;
            {label}: mad.wide.u32 %at, %i, 16, %cells; mad.lo.u32 %to, %i, 4, %mine; {code}
            add.u32 %i, %i, 1; setp.lt.u32 %p, %i, {count}; @%p bra {label};"""

        def registers(form):
            return "\n".join(form.format(f"%v{i}", f"[%regs+{4 * i}]") for i in range(132))

        store = f"ld.global.v4.b32 {four}, [%at];"
        store += f"tcgen05.st.sync.aligned.32x32b.x4.b32 [%to], {four};"
        load = f"tcgen05.ld.sync.aligned.32x32b.x4.b32 {four}, [%to];"
        load += f"tcgen05.wait::ld.sync.aligned; st.global.v4.b32 [%at], {four};"
        fill = f"""mad.wide.u32 %at, %i, 16, %bytes; ld.global.v4.b32 {four}, [%at];
            mad.lo.u32 %to, %i, 16, %row; st.shared.v4.b32 [%to], {four};"""
        return f"""{HEADER.format(arch=self._arch)}
.extern .shared .align 16 .b8 dynamic[];
.visible .entry rig(.param .u64 cells, .param .u64 bytes, .param .u64 regs)
    .explicitcluster .reqnctapercluster {self._ctas} {{
.shared .align 8 .b64 bar;
.shared .align 4 .b32 slot;
.reg .b64 %cells, %bytes, %regs, %at, %base, %a, %b;
.reg .b32 %v<132>, %x<4>, %thread, %id, %i, %to, %tile, %row, %tmem, %mine;
.reg .b16 %everyone;
.reg .pred %p, %leader, %allocator, %yes, %no;
ld.param.u64 %cells, [cells]; ld.param.u64 %bytes, [bytes]; ld.param.u64 %regs, [regs];
mov.u32 %thread, %tid.x; mov.u32 %id, %ctaid.x; mad.lo.u32 %id, %id, {LANES}, %thread;
mad.wide.u32 %cells, %id, {4 * COLUMNS}, %cells; mad.wide.u32 %regs, %id, 528, %regs;
mad.wide.u32 %bytes, %id, {SHARED // LANES}, %bytes;
mov.u32 %tile, dynamic; add.u32 %tile, %tile, 1023; and.b32 %tile, %tile, -1024;
mad.lo.u32 %row, %thread, {SHARED // LANES}, %tile;
bfe.u32 %to, %tile, 4, 14; cvt.u64.u32 %base, %to;
setp.eq.u32 %leader, %id, 0; setp.lt.u32 %allocator, %thread, 32;
setp.eq.u32 %yes, %id, %id; not.pred %no, %yes;
setp.eq.u32 %p, %thread, 0; @%p mbarrier.init.shared.b64 [bar], 1;
fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;
@%allocator tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [slot], {COLUMNS};
{meet}
ld.shared.u32 %tmem, [slot]; and.b32 %mine, %thread, 96; mad.lo.u32 %mine, %mine, 65536, %tmem;
{loop("store", COLUMNS // 4, store)}
{loop("fill", SHARED // LANES // 16, fill)}
{registers("ld.global.b32 {0}, {1};")}
tcgen05.wait::st.sync.aligned; fence.proxy.async;
{meet}
{body}
tcgen05.wait::ld.sync.aligned; tcgen05.wait::st.sync.aligned;
{meet}
{loop("load", COLUMNS // 4, load)}
{registers("st.global.b32 {1}, {0};")}
{meet}
@%allocator tcgen05.dealloc.{group}.sync.aligned.b32 %tmem, {COLUMNS};
}}
"""
