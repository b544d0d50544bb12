"""Snippets, and ``verify`` on them."""

import numpy as np

from support.snippet import source
from tirx_sync import sim

TICKET = "atom.add.u32 %result, [%memory], 1;"
SIGNAL = "red.release.gpu.add.u32 [%memory+8], 1;"
LEADER = "setp.ne.u32 %p0, %lane, 0; @%p0 exit;"


def await_flag(count=1, offset=8):
    return f"""{{ spin: ld.acquire.gpu.u32 %r0, [%memory+{offset}];
    setp.lt.u32 %p0, %r0, {count}; @%p0 bra spin; }}"""


def scenario(body, check=lambda results, memory: True, grid=1, block=1, cluster=1):
    ptx = source(body, directives=f".reqnctapercluster {cluster}" * (cluster > 1))

    def launch(machine):
        results, memory = np.zeros(grid * block, "uint32"), np.zeros(256, "uint32")
        machine.launch_ptx(ptx, results, memory, grid=grid, block=block)
        machine.synchronize()
        holds = check(results.tolist(), memory.tolist())
        assert holds

    return launch


def verify(*args, grid=1, block=1, cluster=1, **options):
    return sim.verify(
        scenario(*args, grid=grid, block=block, cluster=cluster), progress=False, **options
    )


def rules(report):
    return report.verdict, [finding.rule for finding in report.findings]
