"""Real process groups, with gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tirx_sync import SyncError, distributed, sim
from tirx_sync.kernels.collectives import signatures
from tirx_sync.toolchain import gpu

TESTS = Path(__file__).parents[1]
WORKER = str(TESTS / "support" / "distributed_worker.py")
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TIRX_SYNC_WATCHDOG_MS": "60000",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_all(commands, ranks):
    """Run each ``(arguments, environment)`` at once, and expect every rank to pass."""
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | ENVIRONMENT | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for arguments, environment in commands
    ]
    try:
        output = "".join(process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert output.count(" passed") == ranks, output
    return output


def run_on_nodes(scenario, nodes):
    """One process for each entry of ``nodes``, as torchrun would start it on that node."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(len(nodes))}
    run_all(
        [
            ([WORKER, scenario], shared | {"RANK": str(rank), "GROUP_RANK": node})
            for rank, node in enumerate(nodes)
        ],
        len(nodes),
    )


def under_torchrun(scenario):
    """With one GPU, two processes take turns on it."""
    ranks = min(max(len(gpu.visible()), 2), 8)
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run_all([([*torchrun, *address, WORKER, scenario], {})], ranks)


def test_a_group_that_spans_hosts_rounds_once_and_needs_no_other_rank():
    run_on_nodes("between_hosts", "0101")


@pytest.mark.requires_gpu("sm_90")
def test_every_collective_under_torchrun():
    under_torchrun("on_gpus")


@pytest.mark.requires_gpu("sm_90")
def test_every_collective_passes_opcheck_and_compiles_whole():
    under_torchrun("as_ops")


@pytest.mark.requires_gpu("sm_90")
def test_a_groups_first_collective_may_be_compiled_into_a_cuda_graph():
    under_torchrun("first_call_under_cuda_graphs")


def test_the_kernel_that_compares_calls_across_hosts_traps_with_both_sides():
    calls = np.array([signatures.encode("all_reduce", "float16", "backend", 1, 8)] * 40)
    sim.run(signatures.comparing_kernel(), calls[3].copy(), calls, 3)
    calls[37] = signatures.encode("all_reduce", "bfloat16", "backend", 1, 8)
    with pytest.raises(SyncError, match=r"(?s)rank 3 called .* 8 float16.*rank 37 .* 8 bfloat16"):
        sim.run(signatures.comparing_kernel(), calls[3].copy(), calls, 3)


def assert_both_sides(output):
    assert "rank 0 called all_reduce on 1024 float32" in output
    assert "rank 1 called all_reduce on 1023 float32" in output


@pytest.mark.requires_gpu("sm_90", count=2)  # Two traps at once on one GPU may hang.
def test_ranks_that_disagree_trap_with_both_sides():
    assert_both_sides(under_torchrun("disagree"))


@pytest.mark.requires_gpu("sm_90")
def test_ranks_that_disagree_as_two_streams_of_one_gpu():
    assert_both_sides(run_all([([str(TESTS / "support" / "disagreeing_streams.py")], {})], 1))


@pytest.mark.requires_gpu("sm_90")
def test_cuda_tensors_across_uneven_nodes():
    run_on_nodes("across", "001")


def test_memory_is_zeroed_only_while_every_rank_is_idle(monkeypatch):
    local, seen = torch.ones(64, dtype=torch.uint8), []
    handle = SimpleNamespace(buffer_ptrs=[local.data_ptr(), 0], rank=0, multicast_ptr=0)
    for name, stand_in in {
        "torch.distributed._symmetric_memory.empty": lambda *_, **__: local,
        "torch.distributed._symmetric_memory.rendezvous": lambda *_: handle,
        "torch.cuda.synchronize": lambda _: seen.append(("idle", local.any())),
        "torch.distributed.barrier": lambda _: seen.append(("met", local.any())),
        "tirx_sync.kernels._torch.arch_of": lambda _: "sm_90a",
    }.items():
        monkeypatch.setattr(name, stand_in)
    distributed._allocate(64, None, local.device)
    assert seen == [("idle", True), ("met", True), ("idle", False), ("met", False)]


def test_what_cannot_be_reduced_is_refused():
    with pytest.raises(ValueError, match=r"dense CUDA tensor, got a torch\.strided one on cpu"):
        distributed.all_reduce(torch.ones(4))
    with pytest.raises(TypeError, match="must be a torch tensor, got list"):
        distributed.all_reduce([1.0])
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.symmetric_memory(64)
