"""A million rounds of each protocol on a GPU, with checked payloads, skew and wrapping counters."""

import numpy as np
import pytest
import tvm

import tirx_sync
from support import protocol_workloads as workloads
from support import team_workloads

ROUNDS = 1_000_000
WATCHDOG_MS = 5000  # A fault then traps, and does not leave the GPU spinning.

pytestmark = [pytest.mark.requires_gpu("sm_90"), pytest.mark.timeout(120, method="thread")]

ONE_GPU = {
    "named-barriers": lambda sms: workloads.named_barriers(2 * sms),
    "mbarriers-cta": lambda sms: workloads.mbarrier_ring(2 * sms, "cta"),
    "mbarriers-cluster": lambda sms: workloads.mbarrier_ring(64, "cluster", 8),
    "mbarriers-pair": lambda sms: workloads.mbarrier_pairs(64, 4),
    "grid": lambda sms: workloads.grid_barrier(sms, 256),
    "grid-split": lambda sms: workloads.grid_barrier(3 * sms + 1, 64, split=True, named=True),
    "fan-in": lambda sms: workloads.fan_in(sms // 4, 4, 128),
    "fan-in-named": lambda sms: workloads.fan_in(sms, 2, named=True),
    "tile-counters": lambda sms: workloads.tile_ring(sms // 4, 4, 128),
    "tile-counters-named": lambda sms: workloads.tile_ring(2 * sms, 1, named=True),
    "channel": lambda sms: workloads.channel_ring(sms),
    "channel-wide-and-shallow": lambda sms: workloads.channel_ring(sms, count=3, depth=2),
}
EIGHT_RANKS = {
    "channel-between-gpus": lambda: team_workloads.channel_between_gpus(8, local=8),
    "all-gather": lambda: team_workloads.all_gather(8, local=8),
    "peer-barrier": lambda: team_workloads.peer_rounds(8, local=8, slots=4),
    "peer-signals": lambda: team_workloads.peer_rounds(8, local=8, slots=4, ring=True),
}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with a real GPU")
    return torch


def on_gpu(torch, array):
    return torch.from_numpy(array.view(np.int32)).cuda().view(torch.uint32)


def compiled(func, watchdog_ms=WATCHDOG_MS):
    with tirx_sync.options(watchdog_ms=watchdog_ms):
        return tvm.compile(func, target="cuda", tir_pipeline="tirx")


def stress(torch, workload, *args):
    """The watchdog changes each wait's code, so it only guards a short trial of the real run."""
    for watchdog_ms, rounds in ((WATCHDOG_MS, 1000), (None, ROUNDS)):
        seen = on_gpu(torch, np.zeros(workload.writers.shape, np.uint32))
        compiled(workload.func, watchdog_ms)(*args, seen, rounds)
        got = seen.view(torch.int32).cpu().numpy().view(np.uint32)
        np.testing.assert_array_equal(got, workloads.folded(workload.writers, rounds))


@pytest.mark.parametrize("name", ONE_GPU)
def test_a_million_rounds_lose_no_payload(torch, name):
    workload = ONE_GPU[name](torch.cuda.get_device_properties(0).multi_processor_count)
    stress(torch, workload, on_gpu(torch, workload.state))


@pytest.mark.parametrize("name", EIGHT_RANKS)
def test_a_million_rounds_between_eight_ranks_on_one_gpu_lose_no_payload(torch, name):
    workload = EIGHT_RANKS[name]()
    states = [on_gpu(torch, workload.state) for _ in range(workload.world)]
    peers = torch.tensor([state.data_ptr() for state in states], device="cuda")
    stress(torch, workload, peers, 0, 0)


@pytest.mark.parametrize("name", ["grid", "fan-in", "tile-counters", "channel"])
def test_a_graph_replays_with_no_reset(torch, name):
    workload = ONE_GPU[name](16)
    kernel, state = compiled(workload.func), on_gpu(torch, workload.state)
    seen = on_gpu(torch, np.zeros(workload.writers.shape, np.uint32))
    kernel(state, seen, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(state, seen, 7)
    for _ in range(100):
        seen.view(torch.int32).zero_()
        graph.replay()
        got = seen.view(torch.int32).cpu().numpy().view(np.uint32)
        np.testing.assert_array_equal(got, workloads.folded(workload.writers, 7))


@pytest.mark.parametrize(
    "make",
    [lambda: workloads.grid_barrier(4096, 1024), lambda: workloads.tile_ring(2, 2048, 1024)],
    ids=["grid", "tile-counters"],
)
def test_a_grid_that_cannot_be_resident_is_an_error_at_launch(torch, make):
    workload = make()
    seen = on_gpu(torch, np.zeros(workload.writers.shape, np.uint32))
    with pytest.raises(Exception, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        compiled(workload.func)(on_gpu(torch, workload.state), seen, 1)
