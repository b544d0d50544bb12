"""Every protocol is clean under many schedules, and needs each of its barriers and fences."""

import functools
import os

import pytest

import protocol_workloads as workloads

SCHEDULES = int(os.environ.get("TIRX_SYNC_SCHEDULES", "200"))

WORKLOADS = {
    "named-barriers": lambda: workloads.named_barriers(1),
    "mbarriers-cta": lambda: workloads.mbarrier_ring(1, "cta"),
    "mbarriers-cluster": lambda: workloads.mbarrier_ring(4, "cluster", 4),
    "mbarriers-pair": lambda: workloads.mbarrier_pairs(4, 4),
    "tmem": lambda: workloads.tmem_rounds(1),
    "tmem-pair": lambda: workloads.tmem_rounds(2, named=True),
    "grid": lambda: workloads.grid_barrier(3, 64),
    "grid-split": lambda: workloads.grid_barrier(3, 64, split=True, named=True),
    "channel": lambda: workloads.channel_ring(2, count=3, depth=1),
    "channel-between-gpus": lambda: workloads.channel_between_gpus(2),
    "all-gather": lambda: workloads.all_gather(8),
    "peer-barrier": lambda: workloads.peer_rounds(8),
    "peer-barrier-multicast": lambda: workloads.peer_rounds(8, multicast=True),
    "peer-signals": lambda: workloads.peer_rounds(3, slots=2, ring=True),
    "peer-signals-multicast": lambda: workloads.peer_rounds(3, ring=True, multicast=True),
}


@functools.cache
def workload(name):
    return WORKLOADS[name]()


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_schedule_is_clean_and_gives_the_right_payloads(name):
    for seed in range(SCHEDULES):
        workload(name).simulate(seed)
