import collections
import itertools
import json

import numpy as np
import pytest
from tvm.script import tirx as T

from support.cuda_switch import reports
from tirx_sync import sim

LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"


@T.prim_func
def loads(A: T.Buffer((2, 4), "float32"), expected: T.int32, rounds: T.int32):
    T.device_entry()
    T.cta_id([2])
    tx = T.thread_id([64])
    tiles = T.alloc_buffer((2, 4), "float32", scope="shared", align=16)
    full = T.alloc_buffer((1,), "uint64", scope="shared")
    if tx == 0:
        T.ptx.mbarrier.init(full.ptr_to([0]), 1)
    for k in range(rounds):
        T.cuda.cta_sync()
        if tx == 0:
            T.ptx.mbarrier.arrive.expect_tx(full.ptr_to([0]), expected)
            for i in range(2):
                T.ptx[LOAD](tiles.ptr_to([i, 0]), A.ptr_to([i, 0]), T.uint32(16), full.ptr_to([0]))
        T.ptx.mbarrier.wait(full.ptr_to([0]), k % 2)


A = np.zeros((2, 4), "float32")


def trace_of(report, tmp_path):
    report.save_trace(tmp_path / "trace.json")
    return json.loads((tmp_path / "trace.json").read_text())


def test_a_trace_holds_every_wait_arrival_and_copy(tmp_path):
    events = trace_of(sim.run(loads, A, 32, 3), tmp_path)["traceEvents"]
    counts = collections.Counter(
        (event["cat"], ".".join(event["name"].split(".")[:2])) for event in events if "cat" in event
    )
    assert counts.pop(("wait", "mbarrier.try_wait")) >= 2 * 2 * 3
    assert counts == {
        ("wait", "bar.sync"): 2 * 2 * 3,
        ("signal", "mbarrier.arrive"): 2 * 3,
        ("async", "cp.async"): 2 * 2 * 3,
        ("signal", "cp.async"): 2 * 2 * 3,
    }
    arrivals = [event["args"] for event in events if event["name"].startswith("mbarrier.arrive")]
    assert sorted(arrival["phase"] for arrival in arrivals) == [0, 0, 1, 1, 2, 2]
    assert all("full" in a["on"] and a["source"].startswith("test_trace.py:") for a in arrivals)
    processes = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert processes == {"GPU 0, block (0, 0, 0)", "GPU 0, block (1, 0, 0)"}


def test_an_update_shows_what_its_first_lane_found(tmp_path):
    (report,) = reports('PUT("red.relaxed.gpu.add", flag, 3);', block=96, seeds=1)
    events = trace_of(report, tmp_path)["traceEvents"]
    found = [int(event["args"]["found"], 16) for event in events if event["name"].startswith("red")]
    assert found == [0, 3 * 32, 3 * 64]


def test_the_spans_of_one_row_do_not_overlap(tmp_path):
    rows = collections.defaultdict(list)
    for event in trace_of(sim.run(loads, A, 32, 20), tmp_path)["traceEvents"]:
        if event["ph"] == "X":
            rows[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert len(rows) > 2 * 3
    for spans in rows.values():
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans)))


def test_the_trace_of_a_deadlock_shows_who_still_waits(tmp_path):
    events = trace_of(sim.explore(loads, A, 48, 1, schedules=1), tmp_path)["traceEvents"]
    stuck = [event for event in events if event["name"].endswith("(unfinished)")]
    assert len({(event["pid"], event["tid"]) for event in stuck}) == 2 * 2
    assert all(event["name"].startswith("mbarrier.try_wait") for event in stuck)
    assert events[-1]["name"] == "deadlock"


def test_a_long_trace_keeps_its_end_and_says_so(tmp_path):
    report = sim.run(loads, A, 32, 3800)
    trace = trace_of(report, tmp_path)
    events = [event for event in trace["traceEvents"] if "cat" in event]
    assert len(events) == 65536
    assert trace["otherData"]["dropped_events"] > 0
    assert max(event["args"].get("phase", 0) for event in events) == 3799


def test_there_is_no_trace_without_detection(tmp_path):
    with pytest.raises(ValueError, match="detect was False"):
        sim.run(loads, A, 32, 1, detect=False).save_trace(tmp_path / "trace.json")
