"""GridBarrier and Channel beside NVIDIA's algorithms in CUDA C++.

Needs a GPU, torch, CMake and nvcc: python benchmarks/protocols.py [--chart docs/protocols.svg]
"""

import argparse
from collections.abc import Sequence

import tvm
from handoff import FLOATS, STATE_WORDS, Row, compiled, peer, print_table, time_chain, time_grid
from tvm.script import tirx as T

from tirx_sync import Channel, GridBarrier

GRID_SYNC = "cooperative_groups grid.sync"
SEMAPHORE = "cutlass::Semaphore's algorithm"


def grid_rounds(ctas: int) -> tvm.tirx.PrimFunc:
    @T.prim_func
    def rounds(
        state: T.Buffer((STATE_WORDS,), "int32"),
        data: T.Buffer((3, ctas, FLOATS), "float32"),
        count: T.int32,
    ) -> None:
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([FLOATS])
        grid = GridBarrier(state)
        value = data[2, cta, tid]
        for step in range(count):
            data[step % 2, cta, tid] = value
            grid.sync()
            value = data[step % 2, (cta + 1) % ctas, tid] + 1
        data[2, cta, tid] = value

    return rounds


def channel_chain(ctas: int, count: int) -> tvm.tirx.PrimFunc:
    link = Channel("float32", lanes=FLOATS // count, count=count)
    stride = link.state_bytes // 4

    @T.prim_func
    def chain(
        state: T.Buffer((STATE_WORDS,), "int32"), row: T.Buffer((FLOATS,), "float32"), laps: T.int32
    ) -> None:
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([FLOATS // count])
        inbox = link.receiver(state.ptr_to([cta * stride]), tid)
        outbox = link.sender(state.ptr_to([(cta + 1) % ctas * stride]), tid)
        values = T.alloc_local([count], "float32")
        if cta == ctas - 1:
            for i in T.unroll(count):
                values[i] = row[tid * count + i]
            outbox.send(values)
        for _ in range(laps):
            inbox.recv(values)
            for i in T.unroll(count):
                values[i] += 1
            outbox.send(values)
        if cta == ctas - 1:
            for i in T.unroll(count):
                row[tid * count + i] = values[i]

    return chain


def measure() -> list[Row]:
    rows = []
    for ctas in (132, 528):
        ns = time_grid({"ours": compiled(grid_rounds(ctas)), "peer": peer("grid_sync", ctas)}, ctas)
        rows.append(Row(f"GridBarrier, {ctas} CTAs", ns["ours"], GRID_SYNC, ns["peer"]))
    for ctas in (8, 132):
        launches = {
            "ours": compiled(channel_chain(ctas, 1)),
            "peer": peer("voting_semaphore", ctas),
        }
        ns = time_chain(launches, ctas)
        rows.append(Row(f"Channel, {ctas} CTAs", ns["ours"], SEMAPHORE, ns["peer"]))
    return rows


def draw(rows: Sequence[Row], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    ours = axes.barh([y - 0.2 for y in places], [row.ours for row in rows], 0.38, color="#1f6feb")
    peers = axes.barh([y + 0.2 for y in places], [row.peer for row in rows], 0.38, color="#b1b8c0")
    axes.bar_label(ours, [f"{row.ours:.0f}  tirx_sync" for row in rows], padding=4, fontsize=9)
    axes.bar_label(peers, [f"{r.peer:.0f}  {r.peer_name}" for r in rows], padding=4, fontsize=9)
    axes.set_yticks(places, [row.what for row in rows])
    axes.set_xlabel("nanoseconds per barrier or hand-off (lower is better)")
    axes.set_xlim(0, 1.7 * max(row.peer for row in rows))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tirx_sync"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="PATH", help="also draw a chart; needs matplotlib")
    chart = parser.parse_args().chart
    rows = measure()
    print_table(rows)
    if chart:
        draw(rows, chart)


if __name__ == "__main__":
    main()
