"""Ranks as threads, beside a prototype of ranks as processes that share one simulator.

    python benchmarks/ranks.py

Four ranks use the same ``Simulator``. Threads call it directly. Processes call it through a pipe,
and keep their tensors in shared memory, which it maps too. The prototype leaves out what could
only cost more, such as ops that wait behind a kernel. Each figure is CPU time in all processes.
"""

import importlib
import multiprocessing
import threading
import time
from multiprocessing import connection
from multiprocessing.shared_memory import SharedMemory

import numpy as np

RANKS, ITEMS, REPEATS = 4, 1 << 14, 500
DOUBLE = """.version 8.7 .target sm_90 .address_size 64
.visible .entry double(.param .u64 p) {
  .reg .b64 %a; .reg .f32 %x;
  ld.param.u64 %a, [p]; ld.global.f32 %x, [%a]; add.f32 %x, %x, %x; st.global.f32 [%a], %x; ret;
}"""


class Simulator:
    def __init__(self):
        from tirx_sync import sim

        self.machine, self.arrays, self.segments = sim.Machine(RANKS), {}, {}

    def poll(self, rank):
        """The least that an op needs: it asks whether its stream has work queued."""
        return self.machine.default_stream(rank).record() is not None

    def adopt(self, rank, memory):
        """``memory`` is a rank's array, or the name of its shared memory."""
        self.arrays.pop(rank, None)
        if isinstance(memory, str):
            self.segments[rank] = SharedMemory(memory)
            memory = np.ndarray(ITEMS, "float32", self.segments[rank].buf)
        self.arrays[rank] = memory

    def launch(self, rank):
        self.machine.launch_ptx(DOUBLE, self.arrays[rank], grid=1, block=1, gpu=rank)
        self.machine.synchronize()


def work(call, phase, shared):
    import torch

    tensor = segment = None
    for step in range(REPEATS):
        if phase == "a call":
            call("poll")
            continue
        if step == 0 or phase == "a new tensor of 64 KiB":
            tensor = None
            if shared:
                segment = SharedMemory(create=True, size=4 * ITEMS)
                tensor = torch.from_numpy(np.ndarray(ITEMS, "float32", segment.buf)).fill_(1)
                call("adopt", segment.name)
                segment.unlink()
            else:
                call("adopt", (tensor := torch.empty(ITEMS).fill_(1)).numpy())
        if phase == "a launch and a wait":
            tensor[0] = 1
            call("launch")
            assert tensor[0] == 2


def as_threads(simulator, phase):
    def rank(index):
        work(lambda name, *args: getattr(simulator, name)(index, *args), phase, shared=False)

    start = time.process_time()
    for index in range(RANKS):  # They take turns.
        (thread := threading.Thread(target=rank, args=[index])).start()
        thread.join()
    return time.process_time() - start


def rank_process(pipe):
    def call(*request):
        pipe.send(request)
        return pipe.recv()

    importlib.import_module("torch")
    pipe.send(time.process_time())
    for phase in iter(pipe.recv, None):
        start = time.process_time()
        work(call, phase, shared=True)
        pipe.send(time.process_time() - start)


def as_processes(simulator, pipes, phase):
    start, ranks_seconds, busy = time.process_time(), 0.0, list(pipes)
    for pipe in pipes:
        pipe.send(phase)
    while busy:
        for pipe in connection.wait(busy):
            if isinstance(message := pipe.recv(), float):
                ranks_seconds += message
                busy.remove(pipe)
            else:
                pipe.send(getattr(simulator, message[0])(pipes.index(pipe), *message[1:]))
    return ranks_seconds + time.process_time() - start


def show(what, threads, processes, unit):
    print(f"{what:24}{threads:8.1f}{processes:11.1f} {unit:4}{processes / threads:6.1f}")


def main():
    importlib.import_module("torch")
    simulator, context = Simulator(), multiprocessing.get_context("spawn")
    started = time.process_time()
    pipes, ends = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    ranks = [context.Process(target=rank_process, args=[end]) for end in ends]
    for rank in ranks:
        rank.start()
    print(f"{'':24}{'threads':>8}{'processes':>11}{'ratio':>11}")
    show("the start", started, started + sum(pipe.recv() for pipe in pipes), "s")
    for phase in "a call", "a new tensor of 64 KiB", "a launch and a wait":
        seconds = as_threads(simulator, phase), as_processes(simulator, pipes, phase)
        show(phase, *(1e6 * each / (RANKS * REPEATS) for each in seconds), "us")
    for pipe, rank in zip(pipes, ranks, strict=True):
        pipe.send(None)
        rank.join()


if __name__ == "__main__":
    main()
