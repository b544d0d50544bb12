"""torch's ops on several streams: what orders them, and what is a race."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.requires_gpu
RACE = "data-race"


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def forked():
    """A stream that follows the current one's work so far."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def keep_busy():
    torch.cuda._sleep(20_000_000)


def test_a_race_names_ops_streams_and_lines(reports):
    x = ones(4)
    with reports(RACE) as found, torch.cuda.Stream():
        x.neg_()
    text = found[0].message
    assert "aten::neg_ on stream" in text and "aten::ones on the default stream" in text
    assert "thread" not in text and "wait" in found[0].fix


@pytest.mark.parametrize("column, rules", [(3, []), (0, [RACE])])
def test_a_long_column_is_exactly_its_own_items(column, rules, reports):
    x = ones(5000, 4)
    with reports(*rules):
        with forked():
            x[:, 0].sum()
        x[-1, column:][:1].zero_()


INDEXED = {
    "index": lambda x, rows: x[rows],
    "negative": lambda x, rows: x[rows - 8, 1:],
    "pairs": lambda x, rows: x[rows, rows],
    "transposed": lambda x, rows: x.T[:, rows],
    "assign": lambda x, rows: x.index_put_((rows,), x.new_zeros(())),
    "index_select": lambda x, rows: x.index_select(0, rows),
    "index_add": lambda x, rows: x.index_add_(0, rows, x.new_ones(2, 8)),
    "embedding": lambda x, rows: torch.nn.functional.embedding(rows, x),
    "gather": lambda x, rows: x.gather(0, rows[:, None].expand(2, 8)),
    "scatter": lambda x, rows: x.scatter_(0, rows[:, None].expand(2, 8), 5.0),
    "take": lambda x, rows: x.take(rows * 8 + 3),
}


@pytest.mark.parametrize("op", INDEXED.values(), ids=INDEXED)
def test_an_indexed_op_touches_only_its_rows(op, reports):
    x, rows = ones(8, 8), torch.tensor([1, 6], device="cuda")
    with reports():
        with forked():
            op(x, rows)
        x[2:6].mul_(2)
    with reports(RACE):
        with forked():
            op(x, rows)
        x[6].mul_(2)


def test_streams_nest_and_torch_stream_is_one_of_them():
    first, second = torch.cuda.Stream(), torch.Stream()
    with first, second, first, torch.cuda.stream(None):
        assert torch.cuda.current_stream() == first != second
    with second, second:
        assert torch.accelerator.current_stream().stream_id == second.stream_id
        x, event = ones(4), torch.Event()
        event.record()
    event.wait()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and x.sum() == 4
    assert isinstance(first, torch.Stream) and second.device == x.device
    assert torch.Stream("cpu").device.type == "cpu"


def test_elapsed_time_needs_the_host_to_have_waited():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x = ones(4).neg_()
    start.record()
    keep_busy(), x.neg_()
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_backward_runs_each_node_on_its_forwards_stream(reports):
    seen = {}

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(context, x, name):
            context.name = name
            return x * 2

        @staticmethod
        def backward(context, gradient):
            seen[context.name] = torch.cuda.current_stream()
            return gradient * 2, None

    main, leaf = torch.cuda.current_stream(), ones(64, requires_grad=True)
    with reports():
        shared, branches = leaf * 1, {}
        for name in "left", "right":
            with forked() as side:
                branches[name] = Spy.apply(shared, name).exp().log(), side
        branches["left"][0].register_hook(lambda gradient: gradient * 3)
        for _, side in branches.values():
            main.wait_stream(side)
        sum(Spy.apply(result, "main").sum() for result, _ in branches.values()).backward()
        assert_close(leaf.grad, 16 * ones(64))
    assert seen == {"main": main, **{name: side for name, (_, side) in branches.items()}}


def test_backward_needs_no_wait_for_a_forward_on_another_stream(reports):
    leaf = ones(64, requires_grad=True)
    with reports():
        with forked():
            loss = leaf.sin().exp().sum()
        (gradient,) = torch.autograd.grad(loss, leaf)
        assert_close(gradient, leaf.sin().exp() * leaf.cos())


@pytest.mark.parametrize("last", [torch.sum, lambda y: y], ids=["op", "custom function"])
def test_backward_follows_a_forward_of_another_thread(last, reports):
    seen, leaf = [], ones(1, requires_grad=True)

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            seen.append(torch.cuda.current_stream())
            return gradient * 2

    def forward():
        with forked() as side:
            return last(Spy.apply(leaf.exp())), side

    with reports(), ThreadPoolExecutor(1) as pool:
        loss, side = pool.submit(forward).result()
        loss.backward()
        assert_close(leaf.grad, 2 * leaf.exp())
    assert seen == [side]


@pytest.mark.parametrize("op", [copy.deepcopy, lambda x: x.resize_(64)], ids=["deepcopy", "resize"])
def test_the_host_does_not_wait_for_a_copy_of_a_storage(op, reports):
    x = ones(4)
    torch.cuda.synchronize()
    with reports(RACE):
        moved = op(x)
        with torch.cuda.Stream():
            moved[:4].neg_()


def test_pickling_is_a_read(reports):
    with reports(RACE):
        with forked():
            x = ones(4)
        pickle.dumps(x)


def test_only_the_caller_of_backward_waits_for_it(reports):
    leaf = ones(64, requires_grad=True)
    with reports(RACE):
        with forked():
            leaf.exp().sum().backward()
        leaf.grad.sum()


def pinned(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, pin_memory=True)


TARGETS = {
    "plain": lambda: pinned(4, 4),
    "another dtype": lambda: pinned(4, 4, dtype=torch.float64),
    "a part": lambda: pinned(8, 4)[2:6],
}


@pytest.mark.parametrize("make", TARGETS.values(), ids=TARGETS)
def test_numpy_sees_a_non_blocking_copy_only_after_the_wait(make, reports):
    x, host = ones(4, 4), make()
    view, _ = host.numpy(), x.double()
    with reports():
        keep_busy()
        host.copy_(x, non_blocking=True)
        assert view.sum() == 0
        torch.cuda.current_stream().synchronize()
        assert view.sum() == 16


READS = {"print": str, "format": "{}".format, "float": lambda t: float(t[0, 0]), "op": torch.sum}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("make", [*TARGETS.values(), lambda: pinned(4, 8)[:, ::2]])
def test_reading_a_non_blocking_copy_with_no_wait_is_a_race(make, read, reports):
    with reports(RACE):
        read(make().copy_(ones(4, 4), non_blocking=True))


def test_a_stream_sees_its_own_copies_through_pinned_memory(reports):
    host, x = pinned(4), ones(4)
    with reports():
        for _ in range(3):
            host.copy_(x + 1, non_blocking=True)
            x.copy_(host, non_blocking=True)
        assert x.tolist() == host.tolist() == [4] * 4


@pytest.mark.parametrize("waits", [True, False])
def test_numpy_must_not_refill_the_source_of_a_copy_under_way(waits, reports):
    host, x = pinned(4), ones(4)
    with reports(*[] if waits else [RACE]):
        for batch in range(2):
            host.numpy()[:] = batch
            x.copy_(host, non_blocking=True)
            if waits:
                torch.cuda.current_stream().record_event().synchronize()


@pytest.mark.parametrize("value", [True, False, -1, 0])
def test_no_value_of_a_non_blocking_copy_arrives_early(value, simulated):
    host = torch.full((4,), value, device="cuda").to("cpu", non_blocking=True).numpy()
    assert (host != value).all()
    torch.cuda.synchronize()
    assert (host == value).all()
