from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
from tirx_sync.compiler.options import Options, current


@pytest.fixture
def in_a_worker(monkeypatch):
    monkeypatch.delenv("TIRX_SYNC_WATCHDOG_MS", raising=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # The thread is older than any block.
        yield lambda job: pool.submit(job).result()


def test_a_block_reaches_workers_only_with_all_threads_and_while_it_lasts(in_a_worker):
    with tirx_sync.options(check="off"):
        assert in_a_worker(current) == Options()
        with tirx_sync.options(check="error", all_threads=True):
            with tirx_sync.options(watchdog_ms=5, all_threads=True):
                assert in_a_worker(current) == current() == Options("error", 5)
            assert in_a_worker(current) == Options("error", None)
        assert in_a_worker(current) == Options()


def test_a_threads_own_block_comes_first(in_a_worker):
    def job():
        with tirx_sync.options(check="off"):
            return current()

    with tirx_sync.options(check="error", watchdog_ms=5, all_threads=True):
        assert in_a_worker(job) == Options("off", 5)


def test_emit_keeps_the_options_of_its_call(in_a_worker):
    @T.prim_func
    def waiting(flag: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        T.ptx.semaphore.wait(flag.ptr_to([0]), 1)

    before = in_a_worker(lambda: tirx_sync.emit(waiting, "sm_90a"))
    with tirx_sync.options(watchdog_ms=5, all_threads=True):
        within = in_a_worker(lambda: tirx_sync.emit(waiting, "sm_90a"))
        assert "trap" not in before.cuda
    assert "trap" in within.cuda


@pytest.mark.parametrize("limit", [np.int64(100), np.uint8(100), np.float32(100)])
def test_a_limit_may_be_a_numpy_number(limit):
    with tirx_sync.options(watchdog_ms=limit):
        assert current().watchdog_ms * 10**6 == 10**8  # A uint8 would overflow.


@pytest.mark.parametrize("limit", [np.int64(0), np.True_, True, "5", np.float32("nan")])
def test_a_limit_must_be_a_positive_number(limit):
    with pytest.raises(ValueError, match="positive number"), tirx_sync.options(watchdog_ms=limit):
        pass
