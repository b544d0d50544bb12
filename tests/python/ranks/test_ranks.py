"""Programs of several ranks. cli/test_run.py runs these under ``tirx-sync run --gpus 4``."""

import socket
from importlib.util import find_spec

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem

from support import rank_programs
from tirx_sync import diagnostics

pytestmark = pytest.mark.requires_gpu("sm_90", count=4, multicast=True)


def spawn(world, name, *args):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(rank_programs.main, (world, port, name, *args), world)


def errors(world, name, *args):
    if diagnostics.sink is None:
        pytest.skip("needs `tirx-sync run`")
    with diagnostics.sink.collect() as found:
        try:
            spawn(world, name, *args)
        except torch.multiprocessing.ProcessRaisedException:
            assert found
    return [finding for finding in found if finding.severity == "error"]


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("name", ["nccl", "example", "our_collectives", "torchs_own_op"])
def test_collectives_agree_with_torch_on_one_gpu(name, world):
    spawn(world, name)


def test_data_parallel_averages_gradients():
    spawn(2, "data_parallel")


def test_each_rank_has_its_own_globals_environment_and_random_numbers(tmp_path):
    spawn(3, "own_state", str(tmp_path))


@pytest.mark.parametrize("between", ["barrier", "signal", "nccl"])
def test_a_peers_buffer_may_be_read_after_a_barrier(between):
    spawn(3, "peer_read", between)


@pytest.mark.parametrize("between", [None, "synchronize", "broadcast"])
def test_nothing_less_than_a_barrier_orders_a_peers_buffer(between):
    assert {finding.rule for finding in errors(2, "peer_read", between)} == {"data-race"}


@pytest.mark.parametrize("language", ["triton", *(["cute"] if find_spec("cutlass") else [])])
def test_a_kernels_all_reduce_is_clean_and_races_without_its_barrier(language):
    spawn(4, f"{language}_all_reduce", True)
    assert {finding.rule for finding in errors(4, f"{language}_all_reduce", False)} == {"data-race"}


def test_the_result_of_an_asynchronous_collective_needs_a_wait():
    races = errors(2, "unawaited")
    assert races and all(f.rule == "data-race" and "nccl all_reduce" in f.message for f in races)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("absent", ["rank 1 never joins rank 0 and rank 2 in all_reduce(SUM)", "rank 1 has ended"]),
        ("mismatched", ["rank 0 calls all_reduce(SUM) on 8 float32", "rank 2 calls", "9 float32"]),
        ("absent_from_barrier", ["signal pad of x", "rank 1 has ended", "rank 2 waits"]),
    ],
)
def test_a_deadlock_names_the_ranks(name, texts):
    (finding,) = errors(3, name)
    assert finding.rule == "deadlock" and finding.location.file == rank_programs.__file__
    assert all(text in finding.message for text in texts), finding


@pytest.fixture
def shared(tmp_path):
    context = torch.multiprocessing.get_context("spawn")
    return {
        "folder": str(tmp_path),
        "event": context.Event(),
        "semaphore": context.Semaphore(0),
        "barrier": context.Barrier(2),
        "queue": context.Queue(),
        "pipe": context.Pipe(),
        "other": context.Pipe(),
        "simplex": context.Pipe(duplex=False),
        "value": context.Value("i"),
    }


WAYS = (
    "event, event polled, event in a thread, semaphore, barrier, queue, queue timed, pipe, value, "
    "pipe selected, socket, flock, lockf, file, file slept for"
)


@pytest.mark.parametrize("way", WAYS.split(", "))
def test_a_rank_may_wait_for_another_on_the_host(way, shared):
    spawn(2, "hand_over", way, shared)


@pytest.mark.parametrize(
    ("way", "synchronizes"), [("queue", False), ("file", False), ("sleep", True)]
)
def test_a_wait_on_the_host_orders_only_what_the_peer_had_waited_for(way, synchronizes, shared):
    assert {f.rule for f in errors(2, "hand_over", way, shared, synchronizes)} == {"data-race"}


@pytest.mark.parametrize(
    "way", ["queue", "socket", "pipe and pipe", "pipe and other", "simplex and simplex"]
)
def test_a_message_orders_nothing_until_it_is_read(way, shared):
    spawn(2, "tell_too_early", way, shared, 2)
    assert {f.rule for f in errors(2, "tell_too_early", way, shared, 1)} == {"data-race"}


def test_a_server_in_another_process_relays_what_ranks_have_waited_for():
    with torch.multiprocessing.get_context("fork").Manager() as manager:
        spawn(2, "tell_too_early", "manager", {"manager": manager.Queue()}, 2)


def test_a_packages_own_lock_orders_no_ranks(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "progress_bar.py").write_text(
        "import multiprocessing\nlock = multiprocessing.RLock()\ndef show():\n    with lock: pass\n"
    )
    monkeypatch.syspath_prepend(folder)
    assert {finding.rule for finding in errors(2, "show_progress")} == {"data-race"}


def test_each_rank_logs_for_itself():
    spawn(2, "log_a_tensor")


def test_the_standard_library_works_in_a_rank(tmp_path):
    spawn(2, "use_the_standard_library", str(tmp_path))


def test_a_wait_on_the_host_that_no_rank_ends_is_a_deadlock(shared):
    (finding,) = errors(2, "hand_over", "forgotten", shared)
    assert finding.rule == "deadlock"
    assert "rank 0 waits for its Event at rank_programs.py" in finding.message


def test_a_cuda_tensor_in_a_queue_shares_its_memory(shared):
    spawn(2, "send_a_tensor", shared)


def test_a_polling_rank_lets_another_go_past_a_collective(tmp_path):
    spawn(2, "poll_before_joining", str(tmp_path))


def test_symmetric_memory_is_zero_unless_torchs_pool_reuses_it():
    spawn(2, "fresh_symmetric_memory")
    if hasattr(symm_mem, "get_mem_pool"):
        with pytest.warns(diagnostics.SyncWarning, match="poison-read"):
            spawn(2, "reused_symmetric_memory")


def test_a_storage_may_be_resized_behind_a_collective():
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        spawn(2, "resize_behind_a_collective")


def test_a_group_of_one_needs_no_launcher():
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_gather_into_tensor(out := torch.empty(8, device="cuda"), rank_programs.part(1))
        dist.barrier()
        assert torch.equal(out, rank_programs.part(1))
    finally:
        dist.destroy_process_group()
