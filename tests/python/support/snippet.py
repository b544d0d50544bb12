"""A PTX kernel around a few lines, which leave each thread's answer in %result.

They may use %r0-7, %d0-3, %p0-3, %thread, %block, %warp, %lane, and %memory, which points to 256
zeroed words. %first holds in thread 0. `bars` and `words` are in shared memory.
"""

import numpy as np
import pytest

from tirx_sync import SyncError, sim

HEADER = ".version 8.8\n.target {arch}\n.address_size 64\n"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
SEEDS = range(12)


def source(body, *, arch="sm_90", before="", directives=""):
    return f"""{HEADER.format(arch=arch)}{before}
.visible .entry kernel(.param .u64 results, .param .u64 memory) {directives} {{
.shared .align 16 .b64 bars[8]; .shared .align 16 .b32 words[256];
.reg .b32 %r<8>, %thread, %block, %warp, %lane, %result;
.reg .b64 %d<4>, %memory, %slot; .reg .pred %p<4>, %first;
mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; shr.u32 %warp, %thread, 5;
mov.u32 %lane, %laneid;
setp.eq.u32 %first, %thread, 0; mov.u32 %r0, %ntid.x; mad.lo.u32 %r0, %block, %r0, %thread;
ld.param.u64 %slot, [results]; mad.wide.u32 %slot, %r0, 4, %slot; ld.param.u64 %memory, [memory];
mov.u32 %result, 0;
{body}
st.global.b32 [%slot], %result;
}}"""


def run(body, *, grid=1, block=32, cluster=1, launch=sim.run_ptx, **options):
    """%result by block and thread."""
    text = {name: options.pop(name) for name in ("arch", "before", "directives") if name in options}
    if cluster > 1:
        text["directives"] = f".reqnctapercluster {cluster}"
    results, memory = np.zeros((grid, block), np.uint32), np.zeros(256, np.uint32)
    launch(source(body, **text), results, memory, grid=grid, block=block, **options)
    return results


def fault(rule, body, **options):
    """The finding of ``rule`` among those that the snippet raises."""
    with pytest.raises(SyncError) as raised:
        run(body, **options)
    matching = [finding for finding in raised.value.findings if finding.rule == rule]
    assert matching, raised.value
    return matching[0]


def wait(barrier, parity, order=""):
    return f"""{{ .reg .pred done; again:
    mbarrier.try_wait.parity{order}.shared::cta.b64 done, [{barrier}], {parity};
    @!done bra again; }}"""


def repeat(count, body):
    """Runs ``body`` with ``i`` from 0 up to ``count``."""
    return f"""{{ .reg .b32 i; .reg .pred more; mov.u32 i, 0; loop: {body}
    add.u32 i, i, 1; setp.lt.u32 more, i, {count}; @more bra loop; }}"""


def only(condition, body):
    """Runs ``body`` in the threads where a comparison such as ``eq %warp, 0`` holds."""
    comparison, operands = condition.split(" ", 1)
    return f"""{{ .reg .pred taken; setp.{comparison}.u32 taken, {operands};
    @!taken bra skip; {body} skip: }}"""
