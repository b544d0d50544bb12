"""Notes, ignored rules, and the order of a report."""

import json

import pytest
import tvm
from tvm.script import tirx as T

from support.small_kernels import errors, ints, launch, ptx
from tirx_sync import SyncError, SyncWarning, sim
from tirx_sync.sim.core.system import System


def collide(**options):
    return sim.run_ptx(ptx(), ints(1), 0, kernel="collide", grid=2, block=1, **options)


def test_a_run_without_detection_says_so():
    report = collide(detect=False)
    assert report.findings == [] and len(report.notes) == 1
    assert str(report).startswith("no findings\nnote: detect=False")


@pytest.mark.parametrize("ignore", ["data-race", ["tmem-leak", "data-race"]])
def test_an_ignored_rule_leaves_a_note(ignore):
    report = collide(ignore=ignore)
    assert (report.findings, report.notes) == ([], ["findings of data-race were ignored"])


def test_ignoring_one_rule_silences_no_other():
    with pytest.raises(SyncError, match="data-race"):
        collide(ignore=["proxy-fence"])
    with pytest.raises(SyncError, match="data-races"):
        sim.Machine(ignore=["data-races"])


def test_a_fault_that_stops_the_run_cannot_be_ignored():
    launch(machine := sim.Machine(ignore=["deadlock"]), "wait", ints(1), 1)
    assert "cannot be ignored" in errors(machine)[0].message


@T.prim_func
def careless(data: T.Buffer((1,), "int32")):
    T.device_entry()
    block = T.cta_id([2])
    T.thread_id([1])
    data[0] = block


@pytest.mark.parametrize("ignoring_first", [False, True])
def test_a_kernels_attribute_ignores_a_rule_for_that_kernel_alone(ignoring_first):
    knowing = careless.with_attr("tirx_sync.ignore", ["data-race"])
    assert sim.run(tvm.IRModule({"main": knowing}), ints(1)).findings == []
    machine, data = sim.Machine(), ints(1)
    machine.address(data, name="unguarded")
    for func in (knowing, careless) if ignoring_first else (careless, knowing):
        machine.launch(func, data if func is careless else ints(1))
    (error,) = errors(machine)
    assert "unguarded" in error.message


def race_then_hang(machine):
    launch(machine, "collide", ints(1), 0, grid=2)
    launch(machine, "wait", ints(1), 1)
    with pytest.raises(SyncError) as raised:
        machine.synchronize()
    return raised.value


def test_an_error_has_its_report_in_the_order_of_events():
    error = race_then_hang(sim.Machine())
    assert [finding.rule for finding in error.findings] == ["data-race", "deadlock"]
    assert error.report.findings == error.findings and error.report.steps > 0
    with pytest.warns(SyncWarning, match="data-race"):
        lenient = race_then_hang(sim.Machine(strict=False))
    assert lenient.findings == error.findings[1:] and lenient.report.findings == error.findings


def test_a_trace_has_each_finding_at_its_time_on_its_warps_row(tmp_path):
    report = race_then_hang(sim.Machine()).report
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    race, deadlock = (event for event in events if event.get("cat") == "finding")
    (spin,) = (event for event in events if "unfinished" in event["name"])
    assert spin["name"].startswith("ld.acquire") and spin["ts"] + spin["dur"] == report.steps
    assert race["ts"] < spin["ts"] and rows[race["tid"]] == "warp 0"
    assert (deadlock["tid"], deadlock["ts"]) == (spin["tid"], report.steps)


def test_a_fault_names_the_stale_read_before_it():
    found = []
    for seed in range(60):
        launch(machine := sim.Machine(seed=seed), "hand_over", ints(1), ints(1), grid=2)
        found += [error.message for error in errors(machine) if error.rule == "trap"]
    assert found
    assert all("old value of hand_over_param_0" in text and "allows" in text for text in found)


def test_a_long_run_says_where_its_warps_are():
    class Enough(Exception):
        pass

    def stop(text):
        raise Enough(text)

    machine = sim.Machine()
    machine._system = System(progress=stop, detect=False, max_steps=2**62)
    livelock = """.version 8.0 .target sm_90 .address_size 64 .entry forever() {
        .reg .b64 n; .reg .pred p; mov.b64 n, 1;
        again: add.s64 n, n, 1; setp.ne.s64 p, n, 0; @p bra again; }"""
    machine.launch_ptx(livelock, grid=2, block=64)
    with pytest.raises(Enough, match=r"forever is running after \d s .* at PTX line 3 \(\d\)"):
        machine.synchronize()
