"""Loads return older writes, and stores arrive late, exactly where the ISA's litmus tests allow."""

# ruff: noqa: E501

import pytest

from support.cuda_switch import launch
from tirx_sync import sim

LOAD, STORE = '"ld.relaxed.gpu"', '"st.relaxed.gpu"'
# Each has a fence that the switch removes, and an outcome that only that fence forbids.
LITMUS = {
    "message passing": (2, (1, 0), f"""
        if (CTA == 0) {{ PUT({STORE}, data, 1); if (!broken) RUN("fence.release.gpu"); PUT({STORE}, flag, 1); return; }}
        AWAIT("ld.acquire.gpu", flag, 1); out[0] = 1; out[1] = GET({LOAD}, data);"""),
    "store buffering": (2, (0, 0), f"""
        PUT({STORE}, data + CTA, 1);
        if (broken) RUN("fence.acq_rel.gpu"); else RUN("fence.sc.gpu");
        out[CTA] = GET({LOAD}, data + 1 - CTA);"""),
    "write to read causality": (3, (1, 0), f"""
        if (CTA == 0) PUT({STORE}, data, 1);
        if (CTA == 1) {{ AWAIT({LOAD}, data, 1); if (!broken) RUN("fence.acq_rel.gpu"); PUT({STORE}, flag, 1); }}
        if (CTA == 2) {{ AWAIT("ld.acquire.gpu", flag, 1); out[0] = 1; out[1] = GET({LOAD}, data); }}"""),
    "two writes in each of two threads": (2, (1, 1), f"""
        PUT({STORE}, out + CTA, 1); if (!broken) RUN("fence.sc.gpu"); PUT({STORE}, out + 1 - CTA, 2);"""),
}  # fmt: skip


def outcomes(body, broken, grid, seeds=range(300), width=2):
    seen = set()
    for seed in seeds:
        machine = sim.Machine(seed=seed)
        out = launch(machine, body, broken, grid=grid, block=1)
        assert machine.synchronize().findings == []
        seen.add(tuple(out[:width].tolist()))
    return seen


@pytest.mark.parametrize("name", LITMUS)
def test_an_outcome_shows_unless_its_fence_forbids_it(name):
    grid, weak, body = LITMUS[name]
    assert weak in outcomes(body, True, grid)
    assert weak not in outcomes(body, False, grid)
    assert weak not in outcomes(body, True, grid, seeds=[0])


def test_a_thread_never_reads_a_location_backward():
    body = f"""
    if (CTA == 0) for (int i = 1; i <= 20; ++i) PUT({STORE}, data, i);
    else for (int i = 0; i < 3; ++i) out[i] = GET({LOAD}, data);"""
    seen = outcomes(body, False, 2, width=3)
    assert len(seen) > 10 and all(list(reads) == sorted(reads) for reads in seen)


def test_a_vector_is_not_torn():
    body = """
    if (CTA == 0) for (int i = 1; i <= 4; ++i) asm volatile("st.volatile.v2.s32 [%0], {%1, %1};" :: "l"(data), "r"(i));
    else asm volatile("ld.volatile.v2.s32 {%0, %1}, [%2];" : "=r"(out[0]), "=r"(out[1]) : "l"(data));"""
    assert outcomes(body, False, 2) == {(i, i) for i in range(5)}


def test_an_idiom_that_the_policy_accepts_keeps_its_answer():
    body = f"""
    if (CTA == 1) {{ AWAIT("ld.acquire.gpu", flag, 1); out[TID] = GET({LOAD}, data + TID); return; }}
    PUT({STORE}, data + TID, 1); __threadfence(); __syncthreads();
    if (TID == 0) atomicAdd(flag, 1);"""
    for seed in range(60):
        machine = sim.Machine(seed=seed)
        out = launch(machine, body, grid=2)
        machine.synchronize()
        assert out[:64].all()


def test_a_failure_after_a_stale_read_names_the_read_the_write_and_the_fence():
    def scenario(machine):
        out = launch(machine, LITMUS["message passing"][2], True, grid=2, block=1)
        machine.synchronize()
        assert out[1] == 1

    (finding,) = sim.explore(scenario, progress=False).findings
    assert finding.rule == "assertion-failed"
    for part in "case.cu:3 read an old value", "missing st.relaxed", "release fence", "rarely":
        assert part in finding.message
    assert "release fence" in finding.fix
