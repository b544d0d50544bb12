"""What the barrier and hand-off benchmarks share: the peers, the timing and the table."""

from __future__ import annotations

import ctypes
import functools
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import tvm

FLOATS = 256
"""What a CTA writes, and reads of another's, in one round."""

Launch = Callable[[torch.Tensor, torch.Tensor, int], None]
"""Runs a kernel on ``(state, data, rounds)``."""

STATE_WORDS = 1 << 20
_STEPS = 20_000
_PLACEMENTS = 9


@dataclass(frozen=True)
class Row:
    """One comparison, in nanoseconds for each barrier or hand-off."""

    what: str
    ours: float
    peer_name: str
    peer: float


@functools.cache
def _peers() -> ctypes.CDLL:
    source = Path(__file__).parent / "peers"
    build = source.parents[1] / "build" / "peers"
    arch = "{}{}".format(*torch.cuda.get_device_capability())
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_CUDA_ARCHITECTURES={arch}"]
    for command in (["-S", source, "-B", build, *options], ["--build", build, "--parallel"]):
        subprocess.run(["cmake", *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return ctypes.CDLL(str(build / "libtirx_sync_peers.so"))


def peer(name: str, ctas: int) -> Launch:
    """A kernel of ``peers/``, which is built on first use."""
    function = getattr(_peers(), name)
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]

    def launch(state: torch.Tensor, data: torch.Tensor, rounds: int) -> None:
        if error := function(ctas, state.data_ptr(), data.data_ptr(), rounds):
            raise RuntimeError(f"launching {name} on {ctas} CTAs gave CUDA error {error}")

    return launch


def compiled(func: tvm.tirx.PrimFunc) -> Launch:
    return tvm.compile(tvm.IRModule({"main": func}), target="cuda", tir_pipeline="tirx")


def time_chain(launches: Mapping[str, Launch], ctas: int) -> dict[str, float]:
    """Nanoseconds per hand-off, as a row goes round a ring of CTAs that each add one to it."""
    laps = _STEPS // ctas
    row = torch.arange(FLOATS, dtype=torch.float32, device="cuda")
    return _time(launches, laps, laps * ctas, row, row + laps * ctas)


def time_grid(launches: Mapping[str, Launch], ctas: int) -> dict[str, float]:
    """Nanoseconds per round, in which each CTA takes the next one's row and adds one to it.

    The data is two planes that the rounds use in turn, and one for the input and the result.
    """
    data = torch.arange(3 * ctas * FLOATS, dtype=torch.float32, device="cuda").view(3, ctas, FLOATS)
    return _time(launches, _STEPS, _STEPS, data, data[2].roll(-_STEPS, 0) + _STEPS)


def _time(
    launches: Mapping[str, Launch], rounds: int, steps: int, start: torch.Tensor, end: torch.Tensor
) -> dict[str, float]:
    """The kernels take turns, and every result is checked.

    A word's latency depends on the L2 slice that holds it, so each figure is the median over
    several addresses of the state, the same for every kernel.
    """
    arena = torch.empty(2 * STATE_WORDS, dtype=torch.int32, device="cuda")
    data = torch.empty_like(start)
    samples: dict[str, list[float]] = {name: [] for name in launches}
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for placement in range(-1, _PLACEMENTS):  # The first warms up.
        state = arena[abs(placement) * 33 * 1024 :][:STATE_WORDS]
        for name, launch in launches.items():
            state.zero_()
            data.copy_(start)
            before.record()
            launch(state, data, rounds)
            after.record()
            if not torch.equal(data.flatten()[-end.numel() :], end.flatten()):
                raise AssertionError(f"{name} gave a wrong result")
            samples[name].append(before.elapsed_time(after) * 1e6 / steps)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def print_table(rows: Sequence[Row]) -> None:
    print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}\n")
    print("| What | ns | Against | ns | Ratio |\n|---|--:|---|--:|--:|")
    for row in rows:
        ratio = row.ours / row.peer
        print(f"| {row.what} | {row.ours:.0f} | {row.peer_name} | {row.peer:.0f} | {ratio:.3f} |")
