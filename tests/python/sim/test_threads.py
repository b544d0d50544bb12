"""One machine, used from a thread for each rank."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.small_kernels import ints, launch, rules
from tirx_sync import sim
from tirx_sync.sim.core import threads


def on_each_rank(body, ranks):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(body, range(ranks)))


@pytest.mark.parametrize("late", [0, 0.02])
def test_a_rank_waits_for_the_launches_of_its_peers(late):
    machine, count, data = sim.Machine(4), ints(1), ints(4, 32)

    def rank(gpu):
        for turn in range(1, 11):
            time.sleep(late * (turn % 4 == gpu))
            launch(machine, "bump", data[gpu], block=32, gpu=gpu)
            launch(machine, "meet", count, 4 * turn, gpu=gpu)
            assert rules(machine) == []
            assert data[gpu, 0] == turn

    on_each_rank(rank, 4)
    assert count[0] == 40


def test_every_rank_hears_of_the_fault_that_dropped_its_launch():
    machine, count, gate = sim.Machine(2), ints(1), threading.Barrier(2)

    def rank(gpu):
        launch(machine, "meet", count, 3, gpu=gpu)
        gate.wait()
        return rules(machine)

    assert on_each_rank(rank, 2) == [["deadlock"]] * 2


def test_a_rank_that_never_launches_is_a_deadlock():
    machine, count = sim.Machine(2), ints(1)

    def rank(gpu):
        if gpu == 0:
            launch(machine, "meet", count, 2)
            return rules(machine)

    assert on_each_rank(rank, 2)[0] == ["deadlock"]


@pytest.mark.parametrize("daemon", [False, True])
def test_a_deadlock_waits_for_a_peer_that_is_busy_and_for_no_bystander(daemon):
    machine, count, stop = sim.Machine(2), ints(1), threading.Event()

    def heartbeat(stop):
        while not stop.wait(0.01):
            pass

    def late_peer():
        time.sleep(0.2)
        launch(machine, "meet", count, 2, gpu=1)

    threading.Thread(target=heartbeat, args=[stop], daemon=True).start()
    threading.Thread(target=stop.wait).start()
    try:
        threading.Thread(target=late_peer, daemon=daemon).start()
        launch(machine, "meet", count, 2)
        assert rules(machine) == []
        launch(machine, "meet", count, 4)
        assert rules(machine) == ["deadlock"]
    finally:
        stop.set()


def test_a_deadlock_outlasts_an_idle_bystander_but_no_idle_peer(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.5)
    machine, count, lock = sim.Machine(2), ints(1), threading.Lock()

    def late_peer():
        time.sleep(1.2)
        launch(machine, "meet", count, 2, gpu=1)

    launch(machine, "meet", count, 2)
    with lock:
        threading.Thread(target=lambda: lock.acquire()).start()
        threading.Thread(target=late_peer).start()
        assert rules(machine) == []
        launch(machine, "meet", count, 4)
        with pytest.raises(ValueError, match="deadlock") as raised:
            machine.synchronize()
    assert any("were idle" in note for note in raised.value.report.notes)


def test_a_rank_that_waits_on_the_host_for_a_stuck_one_is_a_deadlock():
    machine, count, gate = sim.Machine(2), ints(1), threading.Barrier(2, timeout=60)

    def rank(gpu):
        if gpu == 1:
            return gate.wait()
        launch(machine, "meet", count, 2)
        found = rules(machine)
        gate.wait()
        return found

    assert on_each_rank(rank, 2)[0] == ["deadlock"]


def test_python_exits_cleanly_while_a_daemon_thread_runs_a_machine():
    program = """if True:
        import sys, threading, time
        sys.modules["torch"] = None  # tvm-ffi would take seconds to import it.
        import numpy as np
        from tirx_sync import sim

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(1.5)  # Long enough for the run to end, as a deadlock.

        machine, slow = sim.Machine(), SlowExit()
        ptx = '''.version 8.7 .target sm_90 .address_size 64
        .visible .entry count(.param .u64 p) {
          .reg .b64 %a; ld.param.u64 %a, [p]; L: red.global.add.u32 [%a], 1; bra L;
        }'''
        machine.launch_ptx(ptx, count := np.zeros(1, "uint32"), grid=1, block=32)
        threading.Thread(target=machine.synchronize, daemon=True).start()
        while not count[0]:
            time.sleep(0.01)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
