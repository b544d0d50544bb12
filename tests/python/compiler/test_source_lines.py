import linecache
import re
import runpy
import shutil

import pytest
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.backend.cuda.lang.pipeline import MBarrier
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from support import ptxas, stock_kernels
from tirx_sync.compiler import cuda_source
from tirx_sync.testing import listing
from tirx_sync.toolchain import nvidia

ARCH = "sm_90a"


@T.inline
def fence():
    T.ptx["fence.sc.sys"]()


@T.prim_func
def varied(A: T.Buffer((128,), "int32"), B: T.Buffer((128,), "int32")):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([128])
    pool = SMEMPool()
    barrier = MBarrier(pool, 1, leader=tx == 0)
    staged = pool.alloc((128,), "int32")
    pool.commit()
    barrier.init(128)
    Tx.cta.copy(staged[:], A[:])
    fence()
    barrier.wait(0, 0)
    for i in T.vectorized(4):
        B[i] = A[i]
    seen = T.alloc_local((1,), "int32")
    seen[0] = 0
    while seen[0] != 3:
        T.ptx["ld.acquire.gpu.global.s32"](seen[0], A.ptr_to([0]))
    if tx == 5:
        B[tx] = staged[127 - tx]


def ptx_with_lines(func):
    cuda = cuda_source.build(func, ARCH, line_info=True)[1]
    return nvidia.compile_ptx(cuda, ARCH, line_info=True)


@pytest.fixture(scope="module")
def ptx():
    return ptx_with_lines(varied)


@pytest.mark.parametrize(
    "instruction, source",
    [
        ("mbarrier.init", "barrier.init(128)"),  # Inside a macro of TVM's.
        ("st.shared", "Tx.cta.copy(staged[:], A[:])"),  # TVM drops the span of a tile primitive.
        ("fence.sc.sys", 'T.ptx["fence.sc.sys"]()'),  # Inside a macro of the user's.
        ("mbarrier.try_wait", "barrier.wait(0, 0)"),
        ("st.global.v4", "for i in T.vectorized(4):"),
        ("ld.acquire", 'T.ptx["ld.acquire.gpu.global.s32"](seen[0], A.ptr_to([0]))'),
        ("ld.shared", "B[tx] = staged[127 - tx]"),
    ],
)
def test_an_instruction_has_the_users_line(ptx, instruction, source):
    file, line = re.findall(r"\.loc\s+(\d+) (\d+) 0\n", ptx[: ptx.index(instruction)])[-1]
    name = dict(re.findall(r'\.file\s+(\d+) "(.*)"', ptx))[file]
    assert linecache.getline(name, int(line)).strip() == source


def test_lines_change_no_instruction(ptx):
    plain = nvidia.compile_ptx(cuda_source.build(varied, ARCH)[1], ARCH)
    assert listing.ptx(ptx) == listing.ptx(plain)


def test_ptx_with_lines_assembles(ptx):
    assert ptxas.assemble(ptx, ARCH).startswith(b"\x7fELF")


def test_a_file_name_stays_text(tmp_path):
    file = shutil.copy(stock_kernels.__file__, tmp_path / 'é";\n#error \\.py')
    ptx = ptx_with_lines(runpy.run_path(str(file))["reverse"])
    assert r'/\303\251\042;\012#error \134.py"' in ptx
