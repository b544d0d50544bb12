"""Small CUDA C++ kernels that take three arrays and a switch between a sound and a broken form."""

import functools

import numpy as np

from tirx_sync import sim
from tirx_sync.diagnostics import Location
from tirx_sync.toolchain import nvidia
from tirx_sync.toolchain.line_info import mark_for

HEADER = r"""
#define TID int(threadIdx.x)
#define CTA int(blockIdx.x)
#define RUN(text) asm volatile(text ";" ::: "memory")
#define GET(form, p) [&] { int v; \
  asm volatile(form ".s32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }()
#define PUT(form, p, v) asm volatile(form ".s32 [%0], %1;" :: "l"(p), "r"(int(v)) : "memory")
#define ON(text, p) asm volatile(text ";" :: "r"(SHARED(p)) : "memory")
#define SHARED(p) unsigned(__cvta_generic_to_shared(p))
#define AWAIT(form, p, v) while (GET(form, p) < (v)) {}
#define PHASE(form, p, parity) ON("{ .reg .pred p; L: mbarrier.try_wait.parity" form \
  ".shared.b64 p, [%0], " #parity "; @!p bra L; }", p)
#define CLUSTER_SYNC RUN("barrier.cluster.arrive; barrier.cluster.wait")
template <class T> __device__ T* in_rank(T* p, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
  return p;
}
extern "C" __global__ void kernel(int* data, int* flag, int* out, int broken) {
"""


@functools.cache
def compiled(body, arch="sm_90a", bounds=""):
    """The PTX of a kernel whose line ``n`` is that of ``body``."""
    lines = enumerate(body.splitlines(), 1)
    marked = "".join(f"{mark_for(Location('case.cu', n))}\n{line}\n" for n, line in lines)
    header = HEADER.replace("void kernel", f"void {bounds} kernel")
    return nvidia.compile_ptx(f"{header}{marked}}}", arch, line_info=True)


def launch(machine, body, broken=False, *, grid=1, block=64, cluster=None, **target):
    """Queue the kernel on zeros, and return its ``out``."""
    data, flag, out = (np.zeros(max(grid * block, 256), "int32") for _ in range(3))
    shape = {"grid": grid, "block": block, "cluster": cluster}
    machine.launch_ptx(compiled(body, **target), data, flag, out, int(broken), **shape)
    return out


def reports(body, broken=False, *, seeds=8, **shape):
    """One report for each schedule."""

    def scenario(machine):
        launch(machine, body, broken, **shape)

    return [sim.explore(scenario, schedules=1, seed=s, progress=False) for s in range(seeds)]


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]
