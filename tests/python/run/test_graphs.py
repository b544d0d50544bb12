"""Graphs of torch ops, what a capture refuses, and which ops make the host wait."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import cuda

from tirx_sync import diagnostics

pytestmark = pytest.mark.requires_gpu


def recorded():
    return cuda.current_stream().record_event()


# These do not wait, and can be captured.
QUEUED = {
    "mask to scalar": lambda t: t.x.__setitem__(t.mask, 1.0),
    "rows to tensor": lambda t: t.x.__setitem__(t.rows, t.one),
    "slice to scalar": lambda t: t.x.__setitem__(slice(2), 1.0),
    "masked_fill": lambda t: t.x.masked_fill(t.mask, 2),
    "from pinned": lambda t: t.x.copy_(t.pinned, non_blocking=True),
    "to pinned": lambda t: t.x.to("cpu", non_blocking=True),
    "sort": lambda t: t.x.sort(),
    "clip_grad_norm": lambda t: torch.nn.utils.clip_grad_norm_(t.leaf, 1.0),
}
# These wait for a copy from pageable memory. torch refuses them itself, and the capture goes on.
UPLOADS = {
    "item to scalar": lambda t: t.x.__setitem__(0, 1.0),
    "rows to scalar": lambda t: t.x.__setitem__(t.rows, 1.0),
    "list of rows": lambda t: t.x[[0, 1]],
    "cpu rows": lambda t: t.x[torch.arange(2)],
    "cpu scalar": lambda t: t.x.copy_(torch.tensor(1.0)),
    "tensor": lambda t: torch.tensor([1.0], device="cuda"),
    "to pageable": lambda t: torch.empty(8).copy_(t.x, non_blocking=True),
}
# These wait for the stream. CUDA refuses them, which invalidates the capture.
WAITS = {
    "item": lambda t: t.x.sum().item(),
    "mask": lambda t: t.x[t.mask],
    "mask to tensor": lambda t: t.x.__setitem__(t.mask, t.one),
    "tensor as index": lambda t: t.x[t.rows[0]],
    "blocking copy": lambda t: t.x.copy_(t.pinned),
    "nonzero": lambda t: t.x.nonzero(),
    "unique": lambda t: t.x.unique(),
    "masked_fill by tensor": lambda t: t.x.masked_fill(t.mask, t.one),
    "index_fill by tensor": lambda t: t.x.index_fill(0, t.rows, t.one),
    "normal": lambda t: torch.normal(t.x, t.x),
    "repeat_interleave": lambda t: t.rows.repeat_interleave(t.rows),
    "device": lambda t: cuda.synchronize(),
    "stream": lambda t: cuda.current_stream().synchronize(),
    "event": lambda t: recorded().synchronize(),
}
# CUDA refuses these too.
FORBIDDEN = {
    "query": lambda t: cuda.current_stream().query(),
    "query of an event": lambda t: recorded().query(),
    "another stream": lambda t: t.other.synchronize(),
    "an earlier event": lambda t: t.earlier.query(),
    "wait for an earlier event": lambda t: t.earlier.wait(),
    "fork to the default stream": lambda t: cuda.default_stream().wait_event(recorded()),
}


@pytest.fixture
def t():
    x = torch.ones(8, device="cuda")
    rows, pinned = torch.arange(4, device="cuda"), torch.ones(8).pin_memory()
    made = SimpleNamespace(x=x, mask=x > 0, one=x[0].clone(), rows=rows, pinned=pinned)
    made.leaf = x.clone().requires_grad_()
    made.leaf.grad = x.clone()
    made.other, made.earlier = cuda.Stream(), recorded()
    cuda.synchronize()
    yield made
    cuda.synchronize()


def capture(body, **options):
    """Whether the body raised, and whether the capture's end did."""
    graph, x, raised = cuda.CUDAGraph(), torch.ones(1, device="cuda"), []
    with cuda.Stream():
        graph.capture_begin(**options)
        x.neg_()
        for step in body, graph.capture_end:
            raised.append(True)
            with contextlib.suppress(RuntimeError):
                step()
                raised[-1] = False
    if raised[1]:  # torch's generator stays in its capturing state until a capture succeeds.
        capture(lambda: None)
    return tuple(raised)


@pytest.mark.parametrize("name", [*QUEUED, *UPLOADS, *WAITS])
def test_whether_an_op_makes_the_host_wait(name, t):
    op, before = {**QUEUED, **UPLOADS, **WAITS}[name], cuda.Event(enable_timing=True)
    op(t), op(t), t.one.abs_()  # A GPU waits while it loads an op's code, or allocates.
    cuda.synchronize()
    cuda._sleep(40_000_000), t.one.abs_()
    before.record()
    op(t)
    with pytest.raises(RuntimeError) if name in QUEUED else contextlib.nullcontext():
        before.elapsed_time(before)


@pytest.mark.parametrize("name", [*QUEUED, *UPLOADS, *WAITS, *FORBIDDEN])
def test_a_capture_refuses_what_cuda_does(name, t):
    op = {**QUEUED, **UPLOADS, **WAITS, **FORBIDDEN}[name]
    assert capture(lambda: op(t)) == (name not in QUEUED, name in WAITS or name in FORBIDDEN)


def test_a_relaxed_capture_lets_the_host_wait_for_other_streams(t):
    assert capture(t.other.synchronize, capture_error_mode="relaxed") == (False, False)


def test_a_capture_must_join_its_branches(t):
    def fork():
        t.other.wait_stream(cuda.current_stream())
        with t.other:
            t.x.neg_()

    assert capture(fork) == (False, True) and t.x[0] == 1


def test_replays_of_one_graph_are_ordered_whatever_their_streams(reports):
    x = torch.zeros(8, device="cuda")
    with reports():
        with cuda.graph(graph := cuda.CUDAGraph()):
            seen = x.clone()
            cuda._sleep(1_000_000)
            torch.add(seen, 1, out=x)
        for _ in range(3):
            with cuda.Stream():
                graph.replay()
        cuda.synchronize()
        assert x[0] == 3


def test_a_graph_copies_through_pinned_memory_at_each_replay(reports):
    source, target = torch.zeros(2, 4).pin_memory()
    with reports():
        with cuda.graph(graph := cuda.CUDAGraph()):
            target.copy_(source.cuda(non_blocking=True) * 2, non_blocking=True)
        for value in 1, 2:
            source.fill_(value)
            graph.replay()
            cuda.synchronize()
            assert target.tolist() == [2 * value] * 4


FREES = {
    "dropped": lambda held: held.clear(),
    "resized": lambda held: held[0].resize_(1000),
    "storage emptied": lambda held: held[0].untyped_storage().resize_(0),
    "data replaced": lambda held: setattr(held[0], "data", held[0].clone()),
}


@pytest.mark.parametrize("free", FREES.values(), ids=FREES)
def test_a_graph_must_not_outlive_its_memory(free, reports):
    held = [torch.ones(8, device="cuda")]
    with cuda.graph(graph := cuda.CUDAGraph()):
        total = (held[0] * 2).sum()
    with reports():
        graph.replay()
        assert total == 16
    with reports("out-of-bounds") as found:
        free(held)
        graph.replay()
    assert f"freed at test_graphs.py:{free.__code__.co_firstlineno}" in found[0].message


@pytest.mark.parametrize("records", [True, False])
def test_a_capture_reuses_its_own_freed_memory(records, reports):
    side = cuda.Stream()
    with reports(*[] if records else ["data-race"]):
        with cuda.graph(graph := cuda.CUDAGraph()):
            temporary = torch.ones(256, device="cuda")
            side.wait_stream(cuda.current_stream())
            with side:
                total = temporary.sum()
            if records:
                temporary.record_stream(side)
            del temporary
            torch.zeros(256, device="cuda")
            cuda.current_stream().wait_stream(side)
        graph.replay()
        assert total == 256


def test_a_graph_that_reuses_its_temporaries_replays_with_no_wait_between(reports):
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with reports():
        with torch.cuda.graph(graph):
            x.copy_(x.add(1).neg().neg().abs())
        for _ in range(3):
            graph.replay()
        assert x[0] == 3


def two_graphs(shared):
    """The first has a temporary of the size of the second's result."""
    x, first, second = torch.ones(256, device="cuda"), cuda.CUDAGraph(), cuda.CUDAGraph()
    with cuda.graph(first):
        total = (x * 7).sum()
    with cuda.graph(second, pool=first.pool() if shared else None):
        doubled = x * 2
    return SimpleNamespace(x=x, first=first, second=second, total=total, doubled=doubled)


@pytest.mark.parametrize("shared", [False, True])
def test_a_replay_overwrites_the_results_of_later_graphs_of_its_pool(shared, reports):
    t = two_graphs(shared)
    with reports():
        for _ in range(2):
            t.first.replay(), t.second.replay()
            assert t.total == 7 * 256 and t.doubled[0] == 2
        t.first.replay()
    with reports(*["data-race"] * shared) if diagnostics.sink else contextlib.nullcontext():
        assert (t.doubled[0] != 2) == shared


@pytest.mark.parametrize("shared", [False, True])
def test_graphs_that_share_a_pool_must_not_run_at_once(shared, reports):
    t = two_graphs(shared)
    with reports(*["data-race"] * shared):
        with cuda.Stream():
            t.first.replay()
        t.second.replay()
        cuda.synchronize()


@pytest.mark.filterwarnings("ignore:(?s).*poison-read")  # torch warms up on empty gradients.
def test_graphed_callables_share_a_pool_in_the_order_of_a_training_step():
    layers = [torch.nn.Linear(4, 4).cuda() for _ in range(2)]
    x = torch.rand(2, 4, device="cuda", requires_grad=True)
    (expected,) = torch.autograd.grad(layers[1](layers[0](x)).sum(), x)
    samples = tuple((x.detach().clone().requires_grad_(),) for _ in layers)
    first, second = cuda.make_graphed_callables(tuple(layers), samples)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(second(first(x)).sum(), x)[0], expected)
