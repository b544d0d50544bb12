"""Semaphore hand-off along a chain of CTAs, beside the algorithm of cutlass::Semaphore.

Needs a GPU, torch, CMake and nvcc: python benchmarks/semaphore.py
"""

import tvm
from handoff import FLOATS, STATE_WORDS, Row, compiled, peer, print_table, time_chain
from tvm.script import tirx as T

import tirx_sync


def semaphore_chain(ctas: int) -> tvm.tirx.PrimFunc:
    @T.prim_func
    def chain(
        state: T.Buffer((STATE_WORDS,), "int32"), row: T.Buffer((FLOATS,), "float32"), laps: T.int32
    ) -> None:
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([FLOATS])
        for lap in range(laps):
            T.ptx.semaphore.wait(state.ptr_to([0]), lap * ctas + cta)
            row[tid] += 1
            T.ptx.semaphore.release(state.ptr_to([0]), lap * ctas + cta + 1)

    return chain


def main() -> None:
    rows = []
    for ctas in (8, 132):
        launches = {"peer": peer("voting_semaphore", ctas), "ours": compiled(semaphore_chain(ctas))}
        with tirx_sync.options(watchdog_ms=5000):
            launches["watched"] = compiled(semaphore_chain(ctas))
        ns = time_chain(launches, ctas)
        what = f"Semaphore, chain of {ctas} CTAs"
        rows.append(Row(what, ns["ours"], "cutlass::Semaphore's algorithm", ns["peer"]))
        rows.append(Row(f"{what}, watchdog on", ns["watched"], "watchdog off", ns["ours"]))
    print_table(rows)


if __name__ == "__main__":
    main()
