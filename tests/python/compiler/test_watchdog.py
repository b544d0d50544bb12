import collections
import linecache
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
from support import stock_kernels, stuck_kernels
from support.stuck_kernels import CASES, WAITS
from tirx_sync.testing import assert_ptx

ARCH = "sm_90a"
REPORT = re.compile(
    r"(\S+\.py):(\d+): error: block \((.*?)\), thread \((.*?)\) "
    r"waited over (\S+) ms: (.*) \[watchdog\]"
)


def cuda_of(kernel, **options):
    with tirx_sync.options(check="off", **options):
        return tirx_sync.emit(kernel, ARCH).cuda


def assert_reported(output, statement, values, thread="0, 0, 0", *, limit):
    (report,) = set(REPORT.findall(output))
    assert linecache.getline(report[0], int(report[1])).strip().startswith(statement)
    assert report[2:5] == ("0, 0, 0", thread, limit)
    assert re.fullmatch(values, report[5])


def test_every_wait_is_bounded_and_assembles():
    with tirx_sync.options(check="off", watchdog_ms=100):
        assert_ptx(stuck_kernels.waits, ARCH, count={"trap": len(WAITS)})


def test_the_environment_turns_it_on_and_an_option_turns_it_off(monkeypatch):
    plain = cuda_of(stuck_kernels.waits)
    assert "watchdog" not in plain
    monkeypatch.setenv("TIRX_SYNC_WATCHDOG_MS", "250")
    assert "waited over 250 ms" in cuda_of(stuck_kernels.waits)
    assert cuda_of(stuck_kernels.waits, watchdog_ms=None) == plain


def test_a_kernel_with_no_wait_is_unchanged():
    assert cuda_of(stock_kernels.reverse, watchdog_ms=100) == cuda_of(stock_kernels.reverse)


def test_loops_that_work_are_not_bounded():
    @T.prim_func
    def working(A: T.Buffer((1024,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        i = T.alloc_local((1,), "int32")
        total = T.alloc_local((1,), "int32")
        i[0] = 0
        total[0] = 0
        while i[0] < n:  # Counts.
            total[0] += A[0]
            i[0] += 1
        while i[0] < 2 * n:  # Sums what others wrote.
            T.ptx["ld.relaxed.gpu.global.s32"](total[0], A.ptr_to([i[0]]))
            i[0] += 1
        while i[0] != 0:  # Follows a list.
            i[0] = A[i[0]]
        while i[0] < n:  # Takes tickets.
            T.ptx["atom.relaxed.gpu.global.add.s32"](i[0], A.ptr_to([1]), 1)
            total[0] += i[0]
        while i[0] != 0:  # Serves until told to stop.
            A[2] += 1
            T.ptx["ld.acquire.gpu.global.s32"](i[0], A.ptr_to([3]))
        while i[0] != 1:
            T.ptx["red.relaxed.gpu.global.add.s32"](A.ptr_to([2]), 1)
            T.ptx["ld.acquire.gpu.global.s32"](i[0], A.ptr_to([3]))
        A[4] = total[0]

    assert cuda_of(working, watchdog_ms=100) == cuda_of(working)


def test_a_wait_inside_a_working_loop_is_bounded_alone():
    @T.prim_func
    def rounds(A: T.Buffer((2,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        turn = T.alloc_local((1,), "int32")
        seen = T.alloc_local((1,), "int32")
        turn[0] = 0
        while turn[0] < n:
            T.cuda.wait_until(seen[0], A.ptr_to([0]), seen[0] > turn[0])
            turn[0] = seen[0]

    (line,) = re.findall(r"\.py:(\d+): error", cuda_of(rounds, watchdog_ms=100))
    assert "wait_until" in linecache.getline(__file__, int(line))


def test_a_spin_on_a_plain_load_is_bounded():
    @T.prim_func
    def plain(A: T.Buffer((1,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        while A[0] < 1.0:
            pass

    assert "expected value >= %g, saw value = %g" in cuda_of(plain, watchdog_ms=100)


def test_a_loop_around_a_users_polling_helper_is_bounded():
    source = """__device__ int ready(void* bar) {
      int done;
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
                   : "=r"(done) : "l"(bar));
      return done;
    }"""

    @T.prim_func
    def helped(A: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        while not T.cuda.func_call("ready", bar.data, source_code=source, return_type="bool"):
            pass

    assert "an mbarrier's phase to complete" in cuda_of(helped, watchdog_ms=100)


def test_a_file_name_stays_text(tmp_path):
    file = shutil.copy(stuck_kernels.__file__, tmp_path / '%s{0}");\n#error \\.py')
    with tirx_sync.options(check="off", watchdog_ms=100):
        code = tirx_sync.emit(runpy.run_path(str(file))["waits"], ARCH)
    assert r"/%%s{0}\042);\012#error \134.py:" in code.cuda
    assert "vprintf" in code.ptx


def simulate(kernel, *args):
    with tirx_sync.options(check="off", watchdog_ms=1):
        return tirx_sync.sim.run(kernel, *args, arch=ARCH, strict=False)


def output_of_hang(capfd, kernel, *args):
    with pytest.raises(tirx_sync.SyncError, match=r"\[trap\]"):
        simulate(kernel, *args)
    return capfd.readouterr().out


@pytest.mark.parametrize("name", CASES)
def test_a_simulated_wait_ends_with_its_signal_or_with_a_report(name, capfd):
    kernel, which = stuck_kernels.select(name)
    state = stuck_kernels.initial_state()
    simulate(kernel, state, which, 1)
    assert state[1] == 1
    output = output_of_hang(capfd, kernel, stuck_kernels.initial_state(), which, 0)
    assert_reported(output, *CASES[name], limit="1")


def test_each_stuck_wait_reports_and_none_floods(capfd):
    @T.prim_func
    def crowd(flags: T.Buffer((2,), "int32")):
        T.device_entry()
        cta = T.cta_id([9])
        T.thread_id([128])
        if cta == 8:
            T.ptx.semaphore.wait(flags.ptr_to([0]), 7)
        else:
            T.ptx.semaphore.wait(flags.ptr_to([1]), 9, group="thread")

    reports = REPORT.findall(output_of_hang(capfd, crowd, np.zeros(2, "int32")))
    assert collections.Counter(report[5] for report in reports) == {
        "expected value == 7, saw value = 0": 1,
        "expected value == 9, saw value = 0": 16,
    }


LINK = tirx_sync.Channel("float32", lanes=1, count=4, depth=2)


@pytest.mark.parametrize(
    "which, statement, values",
    [
        (0, "barriers.wait(", stuck_kernels.PHASE),
        (1, "grid.sync(", r"expected \(value \^ 0\) >= 2147483648, saw value = \d+"),
        (2, "receiver.recv(", "expected value == 1, saw value = 0"),
        (3, "sender.send(", r"expected \(2 - value\) < 2, saw value = 0"),
    ],
)
def test_the_waits_of_protocols_name_the_users_line(which, statement, values, capfd):
    @T.prim_func
    def alone(state: T.Buffer((LINK.state_bytes // 4,), "uint32")):
        T.device_entry()
        cta = T.cta_id([2])
        T.thread_id([1])
        barriers = tirx_sync.MBarriers(1)
        barriers.init()
        grid = tirx_sync.GridBarrier(state)
        data = T.alloc_local((4,), "float32")
        for i in T.unroll(4):
            data[i] = 1
        if cta == 0:
            if which == 0:
                barriers.wait(0)
            elif which == 1:
                grid.sync()
            elif which == 2:
                receiver = LINK.receiver(state, 0)
                receiver.recv(data)
            else:
                sender = LINK.sender(state, 0)
                for _ in range(3):
                    sender.send(data)

    output = output_of_hang(capfd, alone, np.zeros(LINK.state_bytes // 4, "uint32"))
    assert_reported(output, statement, values, limit="1")


def test_a_peer_barrier_with_an_absent_peer_is_bounded(capfd):
    @T.prim_func
    def meet(peers: T.Buffer((2,), "int64")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        team = tirx_sync.PeerGroup(peers, 0)
        team.barrier()

    size = tirx_sync.PeerGroup.state_bytes(2, 1)
    with tirx_sync.options(watchdog_ms=1), pytest.raises(tirx_sync.SyncError, match="trap"):
        machine = tirx_sync.sim.Machine(gpus=2)
        states = [np.zeros(size, "uint8") for _ in range(2)]
        machine.launch(meet, np.array([machine.address(states[gpu], gpu) for gpu in (0, 1)]))
        machine.synchronize()
    output = capfd.readouterr().out
    assert_reported(output, "team.barrier(", "expected .*value.*", "1, 0, 0", limit="1")


@pytest.mark.requires_gpu("sm_90")
@pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ,
    reason="processes that trap side by side on one GPU can stall; run make test-gpu",
)
@pytest.mark.parametrize("name", CASES)
def test_a_hang_on_the_gpu_becomes_a_report_and_an_error(name):
    script = (
        "import sys; sys.modules['torch'] = None\n"  # tvm-ffi would spend seconds importing it.
        f"import stuck_kernels; stuck_kernels.main({name!r})"
    )
    result = subprocess.run(  # A trap ruins the CUDA context.
        [sys.executable, "-c", script],
        cwd=os.path.dirname(stuck_kernels.__file__),
        env=os.environ | {"TIRX_SYNC_WATCHDOG_MS": "500"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "signal 1 gave 1" in result.stdout, result.stderr
    assert "signal 0" not in result.stdout
    assert result.returncode == 1 and "CUDA" in result.stderr
    assert_reported(result.stdout, *CASES[name], limit="500")
