"""A finding says how far the edges lead from the earlier access, and where they stop."""

# ruff: noqa: E501

import re

import numpy as np
import pytest

from support.cuda_switch import compiled, errors, reports
from tirx_sync import sim

RELAY = r"""if (CTA == 0 && TID == 5) data[0] = 1;
    if (CTA == 0 && broken != 1) __syncthreads();
    if (CTA == 0 && TID == 40) PUT("st.release.gpu", flag, 1);
    if (CTA == 1 && TID == 0) AWAIT("ld.acquire.gpu", flag, 1);
    if (CTA == 1 && TID == 0 && broken == 2) PUT("st.relaxed.gpu", flag + 1, 1);
    if (CTA == 1 && TID == 0 && broken != 2) PUT("st.release.gpu", flag + 1, 1);
    if (CTA == 2 && TID == 0 && broken == 3) AWAIT("ld.relaxed.gpu", flag + 1, 1);
    if (CTA == 2 && TID == 0 && broken != 3) AWAIT("ld.acquire.gpu", flag + 1, 1);
    if (CTA == 1 && TID == 1) PUT("st.relaxed.gpu", flag + 2, 1);
    if (CTA == 2 && TID == 0) AWAIT("ld.relaxed.gpu", flag + 2, 1);
    if (CTA == 2) __syncthreads();
    if (CTA == 2 && TID == 33) out[0] = GET("ld", data);"""


def lines(finding):
    return {int(line) for line in re.findall(r"case\.cu:(\d+)", finding.message)}


@pytest.mark.parametrize(
    "fault, text, cited",
    [
        (2, "the signal at case.cu:5 has no release of scope .gpu", {1, 4, 5}),
        (3, "the wait at case.cu:7 sees the release, but no acquire of scope .gpu", {1, 4, 7}),
    ],
)
def test_the_link_that_breaks_is_named_and_no_other_signal(fault, text, cited):
    for report in reports(RELAY, fault, grid=3):
        (finding,) = report.findings
        assert "edges lead from the earlier one to the wait at case.cu:4" in finding.message
        assert text in finding.message and lines(finding) == cited


def test_a_chain_that_never_starts_blames_no_signal():
    for report in reports(RELAY, 1, grid=3):
        (finding,) = report.findings
        assert "no edge leaves the earlier one" in finding.message
        assert "the signal" not in finding.message


def test_a_chain_that_stops_short_says_where():
    body = r"""if (CTA == 0 && TID == 0) { data[0] = 1; PUT("st.release.gpu", flag, 1); }
    if (CTA == 1 && TID == 0) AWAIT("ld.acquire.gpu", flag, 1);
    if (CTA == 1 && TID == 33) { for (int i = 0; i < 99; ++i) __nanosleep(9999); out[0] = GET("ld", data); }"""
    (report,) = reports(body, grid=2, seeds=1)
    (finding,) = report.findings
    assert (
        "as far as the wait at case.cu:2, in thread (0, 0, 0) of block (1, 0, 0)" in finding.message
    )


def test_a_fence_before_the_write_is_too_early():
    body = r"""if (TID == 0) { RUN("fence.acq_rel.gpu"); data[0] = 1; PUT("st.relaxed.gpu", flag, 1); }
    if (TID == 32) { AWAIT("ld.acquire.gpu", flag, 1); out[0] = GET("ld", data); }"""
    for report in reports(body):
        assert "its fence comes too early" in errors(report)[0].message


def test_a_thread_that_races_with_its_own_copy_is_not_different_lanes():
    body = r"""__shared__ int word;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(&word)), "l"(data) : "memory");
    PUT("st", &word, 1); RUN("cp.async.wait_all");"""
    for report in reports(body, block=1):
        (finding,) = report.findings
        assert "asynchronous" in finding.message and "lanes" not in finding.message


def test_accesses_of_different_launches_are_said_to_be():
    ptx, data = compiled("data[0] = broken;"), np.zeros(1, "int32")

    def scenario(machine):
        for value in 1, 2:
            machine.launch_ptx(
                ptx, data, None, None, value, grid=1, block=1, stream=machine.stream()
            )

    (finding,) = sim.explore(scenario, schedules=4, progress=False).findings
    assert "different launches" in finding.message and "stream" in finding.fix


def test_an_mbarrier_over_a_value_is_reported_before_what_comes_of_it():
    body = r"""__shared__ long slot;
    PUT("st", (int*)&slot, 0);
    ON("mbarrier.init.shared.b64 [%0], 1", &slot);
    int index = GET("ld", (int*)&slot + 1); out[index] = 1;"""
    (report,) = reports(body, block=1, seeds=1)
    assert [finding.rule for finding in report.findings] == [
        "mbarrier-overwritten",
        "out-of-bounds",
    ]
    assert "case.cu:3" in report.findings[0].message


@pytest.mark.parametrize(
    "partner, barrier",
    [("TID ^ 1", "__syncwarp()"), ("(TID + 1) % 64", "__syncthreads()")],
)
def test_the_barrier_that_is_advised_is_wide_enough(partner, barrier):
    body = f'PUT("st", data + TID, 1); BARRIER; out[TID] = GET("ld", data + ({partner}));'
    for report in reports(body.replace("BARRIER", "")):
        assert all(f.fix.startswith(f"Put {barrier} between") for f in report.findings), report
        assert report.findings
    assert not any(report.findings for report in reports(body.replace("BARRIER", barrier)))


@pytest.mark.parametrize("threads, barrier", [(32, "__syncwarp()"), (64, "__syncthreads()")])
def test_a_warps_barrier_is_advised_only_if_the_lines_race_within_warps_alone(threads, barrier):
    body = """__shared__ int row[64]; row[TID] = TID;
    BARRIER;
    if (TID + 1 < blockDim.x) out[TID] = row[TID + 1];"""
    for report in reports(body.replace("BARRIER", ""), block=threads):
        assert errors(report) and all(barrier in finding.fix for finding in errors(report))
    assert not any(r.findings for r in reports(body.replace("BARRIER", barrier), block=threads))
