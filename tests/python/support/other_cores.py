"""Large GEMMs on one core and on all, in a process of their own: the simulator reads
OMP_NUM_THREADS when it is loaded. Prints what each scenario that is named returned, as JSON."""

import ctypes
import functools
import hashlib
import json
import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tirx_sync import SyncError, kernels, sim

PLANS = {"sm_90a": kernels.gemm_sm90_plan, "sm_100a": kernels.gemm_sm100_plan}
DEPTH = 2048


@functools.cache
def operands(depth):
    return np.random.default_rng(0).standard_normal((2, 512, depth)).astype("float16")


def threads():
    return set(os.listdir("/proc/self/task"))


def new_threads(before):
    """The kernel may list a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 5
    while (new := threads() - before) and time.monotonic() < deadline:
        time.sleep(0.001)
    return len(new)


def seconds_of_other_threads():
    """The median drops a reading that was interrupted between its two clocks."""
    return statistics.median(time.process_time() - time.thread_time() for _ in range(5))


def multiply(arch, depth=DEPTH, ready=None, **options):
    a, b = operands(depth)
    func, args = PLANS[arch](
        torch.tensor(a), torch.tensor(b), out_dtype=torch.float32, sm_count=4, split_k=1
    )
    machine = sim.Machine(arch=arch, seed=1, **options)
    machine.launch(func, *args)
    if ready:
        ready.wait()
    before = threads()
    others = seconds_of_other_threads()
    report = machine.synchronize()
    seconds = seconds_of_other_threads() - others
    c = args[2].numpy()
    return {
        "run": [hashlib.sha256(c).hexdigest(), report.steps, [str(f) for f in report.findings]],
        "error": float(np.abs(c - a.astype("float32") @ b.astype("float32").T).max()),
        "on other threads": seconds,
        "threads left": new_threads(before),
    }


def on_one_core(arch):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        return multiply(arch)
    finally:
        os.sched_setaffinity(0, cores)


def small(arch):
    return multiply(arch, depth=128)


def in_a_child(arch):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, json.dumps(multiply(arch)).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    return json.loads(os.read(reader, 4096))


def after_a_fault(arch):
    try:
        multiply(arch, max_steps=multiply(arch)["run"][1] // 2)
    except SyncError as error:
        assert error.findings[-1].rule == "step-limit"
        return multiply(arch)
    raise AssertionError("the run did not stop")


def after_ctrl_c(arch):
    def interrupt():
        while len(threads() - before) < 2:  # This one and a worker.
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    before = threads()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        multiply(arch, depth=8 * DEPTH)
    except KeyboardInterrupt:
        return multiply(arch) | {"threads left": new_threads(before)}
    raise AssertionError("the run did not stop")


def with_no_new_threads(arch):
    """No thread can start once the default stack is too large to map. This must come last."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(attributes) == 0
    return multiply(arch)


def two_at_once(arch):
    ready, before = threading.Barrier(2), threads()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(multiply, arch, ready=ready) for _ in range(2)]
    assert not new_threads(before)  # Their ends take CPU time, which the next scenario would count.
    return [run.result()["run"] for run in runs]


def threads_in_a_signal_handler(arch):
    """How many more threads there are whenever a handler runs, which could fork."""
    counts, before = [], threads()

    def count(*_):
        counts.append(new_threads(before))
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    signal.signal(signal.SIGALRM, count)
    count()
    result = multiply(arch)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return result | {"threads left": max(counts)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {}
    for scenario in sys.argv[1:]:
        name, arch = scenario.split()
        results[scenario] = globals()[name](arch)
    print(json.dumps(results))
