"""One machine, used from a thread for each rank."""

import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import types
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.small_kernels import ints, launch, rules
from tirx_sync import sim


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


class Holder:
    machine = count = None

    def meet(self):
        time.sleep(0.1)
        launch(Holder.machine, "meet", Holder.count, 2, gpu=1)


def test_a_peer_may_find_the_machine_through_its_class(monkeypatch):
    monkeypatch.setattr(Holder, "machine", machine := sim.Machine(2))
    monkeypatch.setattr(Holder, "count", count := ints(1))
    launch(machine, "meet", count, 2)
    threading.Thread(target=lambda: Holder().meet()).start()
    assert rules(machine) == []


def by_name():
    return globals()["Holder"].machine


def by_import():
    return vars(sys.modules[__name__])["Holder"].machine


def by_attribute():
    return by_attribute.machine


@pytest.mark.parametrize("route", ["reference", "proxy", "name", "import", "attribute"])
def test_a_peer_may_find_the_machine_by_a_route_that_the_collector_does_not_see(route, monkeypatch):
    monkeypatch.setattr(Holder, "machine", machine := sim.Machine(2))
    if route == "attribute":
        monkeypatch.setattr(by_attribute, "machine", machine, raising=False)
    proxy, count = weakref.proxy(machine), ints(1)
    weak = {"reference": weakref.ref(machine), "proxy": lambda: proxy}

    def peer(find):
        time.sleep(0.1)
        launch(find(), "meet", count, 2, gpu=1)

    launch(machine, "meet", count, 2)
    threading.Thread(target=peer, args=[weak.get(route) or globals()[f"by_{route}"]]).start()
    assert rules(machine) == []


def test_a_peer_may_find_the_machine_in_the_installed_package_that_uses_it(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "kernel_library", library := types.ModuleType("kernel_library")
    )
    library.__file__ = "/lib/site-packages/kernel_library.py"
    vars(library).update(machine=sim.Machine(2), count=ints(1), launch=launch, time=time)
    source = """if True:
        class Peer:
            def run(self):
                time.sleep(0.1)
                self.meet(1)

            def meet(self, gpu):
                launch(machine, "meet", count, 2, gpu=gpu)

        def finish():
            return machine.synchronize()
    """
    exec(source, vars(library))
    library.Peer().meet(0)
    threading.Thread(target=library.Peer().run).start()
    assert library.finish().findings == []


def test_a_peer_may_wait_for_another_process():
    machine, count, context = sim.Machine(2), ints(1), multiprocessing.get_context("fork")
    gate = context.Semaphore(0)
    (child := context.Process(target=lambda: (time.sleep(0.3), gate.release()))).start()

    def peer():
        gate.acquire()
        launch(machine, "meet", count, 2, gpu=1)

    launch(machine, "meet", count, 2)
    threading.Thread(target=peer).start()
    assert rules(machine) == []
    child.join()


@pytest.mark.parametrize("kind", [threading.Lock, threading.Semaphore])
def test_a_deadlock_waits_for_a_timer_that_wakes_a_peer_and_for_no_other(kind):
    if kind is threading.Lock and not os.path.exists("/proc/self/syscall"):
        pytest.skip("needs Linux's own /proc")
    machine, count, gate = sim.Machine(2), ints(1), kind()

    def peer():
        gate.acquire()
        launch(machine, "meet", count, 2, gpu=1)
        gate.acquire()

    gate.acquire()
    threading.Thread(target=peer).start()
    (bystander := threading.Timer(3600, print)).start()
    try:
        threading.Timer(0.2, gate.release).start()
        launch(machine, "meet", count, 2)
        assert rules(machine) == []
        launch(machine, "meet", count, 4)
        assert rules(machine) == ["deadlock"]
    finally:
        bystander.cancel()
        gate.release()


@pytest.mark.parametrize("way", ["join", "future"])
@pytest.mark.parametrize("timeout, expected", [(0.3, []), (4.1, []), (5, ["deadlock"])])
def test_a_short_time_out_expires_and_a_long_one_is_a_safety_net(way, timeout, expected):
    machine, count, found = sim.Machine(2), ints(1), []

    def first():
        launch(machine, "meet", count, 2)
        found.append(rules(machine))

    with ThreadPoolExecutor(1) as pool:
        if way == "join":
            (thread := threading.Thread(target=first)).start()
            wait_for_first = thread.join
        else:
            wait_for_first = functools.partial(futures.wait, [pool.submit(first)])
        wait_for_first(timeout)
        if not found:
            launch(machine, "meet", count, 2, gpu=1)
            assert rules(machine) == []
        wait_for_first()
    assert found == [expected]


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
