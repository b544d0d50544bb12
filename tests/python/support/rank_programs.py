"""One rank's part of each test in tests/python/ranks. All would run on a host with the GPUs."""

import asyncio
import fcntl
import io
import logging
import os
import pickle
import runpy
import select
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl

from support import distributed_worker

EXAMPLES = Path(__file__).parents[3] / "examples"
own = {}


def main(rank, world, port, name, *args):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in numbers.items()}, MASTER_ADDR="127.0.0.1")
    if name == "example":
        runpy.run_path(str(EXAMPLES / "all_reduce.py"), run_name="__main__")
        return
    torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if name == "own_state" else "nccl"
    dist.init_process_group(backend, device_id=torch.device("cuda", rank))
    globals()[name](rank, world, *args)
    torch.cuda.synchronize()
    dist.destroy_process_group()


def part(rank, length=8):
    return torch.arange(length, dtype=torch.float32, device="cuda") + 100 * rank


def nccl(rank, world):
    parts = torch.stack([part(each) for each in range(world)])
    for op, expected in [("SUM", parts.sum(0)), ("AVG", parts.mean(0)), ("MAX", parts[-1])]:
        dist.all_reduce(x := part(rank), getattr(dist.ReduceOp, op))
        assert torch.equal(x, expected)
    dist.broadcast(x := part(rank), 1)
    assert torch.equal(x, parts[1])
    dist.reduce(x := part(rank), 1)
    assert torch.equal(x, parts.sum(0) if rank == 1 else parts[rank])
    dist.all_gather_into_tensor(out := torch.empty_like(parts), part(rank), async_op=True).wait()
    assert torch.equal(out, parts)
    dist.reduce_scatter_tensor(out := parts.new_empty(8 // world), part(rank))
    assert torch.equal(out, parts.sum(0).chunk(world)[rank])
    dist.all_to_all_single(out := parts.new_empty(8), part(rank))
    assert torch.equal(out, parts.chunk(world, 1)[rank].flatten())
    dist.scatter(out, list(parts) if rank == 0 else None)
    dist.gather(out, list(whole := torch.zeros_like(parts)) if rank == 1 else None, 1)
    assert rank != 1 or torch.equal(whole, parts)
    ring = [(dist.isend, part(rank), (rank + 1) % world), (dist.irecv, out, (rank - 1) % world)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in ring]):
        work.wait()
    assert torch.equal(out, parts[rank - 1])
    dist.all_gather_object(names := [None] * world, "x" * rank)
    assert names == ["x" * each for each in range(world)]
    pair = dist.new_group([0, world - 1])
    if rank in (0, world - 1):
        both = functional.all_gather_tensor(part(rank), 0, pair)
        assert torch.equal(both, parts[[0, -1]].flatten())
    dist.all_reduce(x := part(rank), dist._make_nccl_premul_sum(0.5))
    assert torch.equal(x, parts.sum(0) / 2)
    halves = [list(range(start, world, 2)) for start in (0, 1)]
    half, both = dist.split_group(split_ranks=halves), [part(rank), -part(rank)]
    with dist._coalescing_manager(half, x.device, async_ops=True) as manager:
        for each in both:
            dist.all_reduce(each, group=half)
    manager.wait()
    assert torch.equal(both[0], parts[rank % 2 :: 2].sum(0)) and torch.equal(both[0], -both[1])
    x = part(rank)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(x)
    graph.replay()
    graph.replay()
    assert torch.equal(x, world * parts.sum(0))
    dist.barrier()


def data_parallel(rank, world):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda(), [rank])
    for step in 1, 2, 3:
        model(part(rank)).sum().backward()
        assert torch.equal(model.module.weight.grad[0], step * part((world - 1) / 2))


def own_state(rank, world, folder):
    own["rank"], os.environ["MINE"] = rank, str(rank)
    torch.manual_seed(rank)
    Path(folder, str(rank)).touch()
    while len(os.listdir(folder)) < world:
        time.sleep(0.001)
    dist.all_reduce(total := torch.ones(1))
    drawn = torch.rand(4), torch.rand(4, device="cuda")
    assert (own["rank"], os.environ["MINE"], total.item()) == (rank, str(rank), world)
    torch.manual_seed(rank)
    assert all(map(torch.equal, drawn, (torch.rand(4), torch.rand(4, device="cuda"))))


def unawaited(rank, world):
    dist.all_reduce(x := part(rank), async_op=True)
    x.sum().item()


def absent(rank, world):
    if rank != 1:
        dist.all_reduce(part(rank))


def mismatched(rank, world):
    dist.all_reduce(part(rank, 8 + rank // 2))


def absent_from_barrier(rank, world):
    _, handle = symmetric(rank)
    if rank != 1:
        handle.barrier()


def symmetric(rank):
    x = symm_mem.empty(128, device="cuda")
    handle = symm_mem.rendezvous(x, dist.group.WORLD)
    return x.copy_(part(rank, 128)), handle


def peer_read(rank, world, between):
    x, handle = symmetric(rank)
    match between:
        case "barrier":
            handle.barrier()
        case "signal":
            handle.put_signal((rank - 1) % world)
            handle.wait_signal((rank + 1) % world)
        case "nccl":
            dist.barrier()
        case "synchronize":
            torch.cuda.synchronize()
        case "broadcast":
            dist.broadcast(part(0), 0)
    handle.get_buffer((rank + 1) % world, x.shape, x.dtype).clone()


def poll(ready, pause=0):
    while not ready():
        if pause:
            time.sleep(pause)


def locked(lock, path, operation):
    lock(own.setdefault("file", open(path, "w")), operation)


def hand_over(rank, world, way, shared, synchronizes=True):
    """Rank 1 tells rank 0, on the host, that its buffer is filled."""
    flag, thing = Path(shared["folder"], way), shared.get(way.split()[0])
    if way in ("flock", "lockf"):
        lock = getattr(fcntl, way)
        if rank == 1:
            locked(lock, flag, fcntl.LOCK_EX)
        signal = lambda: own["file"].close() if way == "flock" else lock(own["file"], fcntl.LOCK_UN)  # noqa: E731
        wait = lambda: locked(lock, flag, fcntl.LOCK_EX)  # noqa: E731
    elif way == "socket":
        server = socket.create_server(("127.0.0.1", 0))
        dist.broadcast_object_list(address := [server.getsockname()])
        signal = lambda: socket.create_connection(address[0]).sendall(bytes(1 << 23))  # noqa: E731
        wait = lambda: server.accept()[0].makefile("rb").read(1 << 23)  # noqa: E731
    else:
        signal, wait = {
            "event": (lambda: thing.set(), lambda: thing.wait()),
            "event polled": (lambda: thing.set(), lambda: poll(thing.is_set)),
            "event in a thread": (
                lambda: thing.set(),
                lambda: ThreadPoolExecutor().submit(thing.wait).result(),
            ),
            "semaphore": (lambda: thing.release(), lambda: thing.acquire()),
            "barrier": (lambda: thing.wait(),) * 2,
            "queue": (lambda: thing.put(bytes(1 << 18)), lambda: thing.get()),
            "queue timed": (lambda: thing.put(1), lambda: thing.get(timeout=30)),
            "pipe": (lambda: thing[1].send(bytes(1 << 19)), lambda: thing[0].recv()),
            "pipe selected": (lambda: thing[1].send(1), lambda: select.select(thing[:1], [], [])),
            "value": (lambda: setattr(thing, "value", 1), lambda: poll(lambda: thing.value)),
            "file": (flag.touch, lambda: poll(flag.exists)),
            "file slept for": (flag.touch, lambda: poll(flag.exists, 0.001)),
            "sleep": (bool, lambda: time.sleep(0.01)),
            "forgotten": (bool, lambda: shared["event"].wait()),
        }[way]
    x, handle = symmetric(rank)
    if rank == 1:
        time.sleep(0.001)  # So rank 0 comes to its wait first.
        x.add_(1)
        if synchronizes:
            torch.cuda.synchronize()
        signal()
    else:
        wait()
        peers = handle.get_buffer(1, x.shape, x.dtype).clone()
        assert way == "sleep" or not synchronizes or torch.equal(peers, part(1, 128) + 1)
    dist.barrier()


def tell_too_early(rank, world, way, shared, read):
    """Rank 1 sends before and after it waits for its buffer. Rank 0 reads ``read`` messages."""
    if way == "socket":
        server = socket.create_server(("127.0.0.1", 0))
        dist.broadcast_object_list(address := [server.getsockname()])
        end = socket.create_connection(address[0]) if rank else server.accept()[0]
        sends, receives = [lambda: end.sendall(b"x")] * 2, [lambda: end.recv(1)] * 2
    elif way in ("queue", "manager"):
        sends, receives = [lambda: shared[way].put(1)] * 2, [shared[way].get] * 2
    else:
        pipes = [shared[name] for name in way.split(" and ")]
        sends = [lambda pipe=pipe: pipe[1].send(1) for pipe in pipes]
        receives = [pipe[0].recv for pipe in pipes]
    x, handle = symmetric(rank)
    if rank == 1:
        sends[0]()
        torch.cuda.synchronize()
        sends[1]()
    else:
        for receive in receives[:read]:
            receive()
        handle.get_buffer(1, x.shape, x.dtype).clone()
    dist.barrier()


def show_progress(rank, world):
    """Rank 0 reads after rank 1 has filled its buffer, but only a lock like tqdm's lies between."""
    import progress_bar

    x, handle = symmetric(rank)
    torch.cuda.synchronize()
    if rank == 0:
        time.sleep(0.001)
    progress_bar.show()
    if rank == 0:
        handle.get_buffer(1, x.shape, x.dtype).clone()
    dist.barrier()


def log_a_tensor(rank, world):
    """Rank 0 waits inside the root's handlers for a collective, which rank 1 logs before."""
    (log := logging.getLogger("trainer")).addHandler(logging.StreamHandler(text := io.StringIO()))
    if rank == 1:
        time.sleep(0.001)
        logging.warning("joining")
    dist.all_reduce(x := part(rank))
    logging.warning("%s", x)
    log.warning(rank)
    logging.basicConfig(force=True)
    dist.barrier()
    assert text.getvalue() == f"{rank}\n"


def use_the_standard_library(rank, world, folder):
    late = ["sh", "-c", "sleep 0.1; echo late"]
    with subprocess.Popen(late, stdout=subprocess.PIPE) as child:
        assert os.read(child.stdout.fileno(), 9) == b"late\n"

    async def run():
        child = await asyncio.create_subprocess_exec(*late, stdout=subprocess.PIPE)
        return await child.communicate()

    assert asyncio.run(run())[0] == b"late\n"
    (link := Path(folder, f"link{rank}")).symlink_to("nowhere")
    copy = shutil.copy2(link, f"{link}.copy", follow_symlinks=False)
    type("Files", (), {"remove": pickle.loads(pickle.dumps(os.remove))})().remove(copy)
    type("Clock", (), {"sleep": time.sleep})().sleep(0)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert sum(loader) == 6


def send_a_tensor(rank, world, shared):
    if rank == 1:
        shared["queue"].put(x := part(rank))
        shared["event"].wait()
        assert torch.equal(x, -part(rank))
    else:
        shared["queue"].get().neg_()
        torch.cuda.synchronize(1)
        shared["event"].set()


def poll_before_joining(rank, world, folder):
    """A collective does not hold up the host, so rank 1 goes on to make the file."""
    if rank == 0:
        poll(Path(folder, "flag").exists, 0.001)
    dist.all_reduce(x := part(rank))
    Path(folder, "flag").touch()
    assert x[0] == 100


def fresh_symmetric_memory(rank, world):
    assert not symm_mem.empty(64, device="cuda").any()


def reused_symmetric_memory(rank, world):
    symm_mem.empty(64, device="cuda").fill_(1)
    symm_mem.empty(64, device="cuda").sum()


def resize_behind_a_collective(rank, world):
    """As FSDP frees a gathered parameter. Rank 1 joins only after rank 0's host has gone on."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["resized"])
    dist.all_reduce(x := part(rank))
    total = x.sum()
    x.untyped_storage().resize_(0)
    store.set("resized", "")
    assert total == 2 * 28 + 800


def torchs_own_op(rank, world):
    ops, (x, _) = torch.ops.symm_mem, symmetric(rank)
    total = world * part((world - 1) / 2, 128)
    assert torch.equal(ops.one_shot_all_reduce(x, "sum", "0"), total)
    ops.multimem_one_shot_reduce_out(x, "sum", 1, "0", out := torch.zeros_like(x))
    assert torch.equal(out, total * (rank == 1))
    ops.reduce_scatter_out(x, "0", False, share := x.new_empty(128 // world))
    assert torch.equal(share, total.chunk(world)[rank])
    assert torch.equal(ops.multimem_all_gather_out(share, "0", x), total)


@triton.jit
def meet(pads, rank, WORLD: tl.constexpr):
    tl.debug_barrier()
    pads = pads.to(tl.pointer_type(tl.int64))
    for peer in tl.static_range(WORLD):
        word = tl.load(pads + peer).to(tl.pointer_type(tl.int32)) + rank
        while tl.atomic_cas(word, 0, 1, sem="release", scope="sys") != 0:
            pass
    for peer in tl.static_range(WORLD):
        word = tl.load(pads + rank).to(tl.pointer_type(tl.int32)) + peer
        while tl.atomic_cas(word, 1, 0, sem="acquire", scope="sys") != 1:
            pass
    tl.debug_barrier()


@triton.jit(do_not_specialize=["rank"])
def one_shot(buffers, pads, out, rank, WORLD: tl.constexpr, BARRIER: tl.constexpr):
    if BARRIER:
        meet(pads, rank, WORLD)
    total = tl.zeros((128,), tl.float32)
    for peer in tl.static_range(WORLD):
        buffer = tl.load(buffers.to(tl.pointer_type(tl.int64)) + peer)
        total += tl.load(buffer.to(tl.pointer_type(tl.float32)) + tl.arange(0, 128))
    tl.store(out + tl.arange(0, 128), total)


def triton_all_reduce(rank, world, barrier):
    x, handle = symmetric(rank)
    tables = handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev
    one_shot[(1,)](*tables, out := torch.empty_like(x), rank, world, barrier)
    assert not barrier or torch.equal(out, world * part((world - 1) / 2, 128))


def cute_all_reduce(rank, world, barrier):
    from support.cute_all_reduce import all_reduce

    x, handle = symmetric(rank)
    all_reduce(handle, out := torch.empty_like(x), barrier)
    assert not barrier or torch.equal(out, world * part((world - 1) / 2, 128))


def our_collectives(rank, world):
    torch.manual_seed(0)
    sequence = distributed_worker.each_collective(world, torch.bfloat16, 256, "cuda")
    multimem = distributed_worker.calls.all_reduce
    sequence.append(multimem(world, torch.bfloat16, 256, 2, "cuda", algorithm="multimem"))
    for call in sequence:
        distributed_worker.start(call)
    for call in sequence:
        call.check(rank)
