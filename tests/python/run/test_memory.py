"""The caching allocator, unwritten memory, and the GPU's capacity."""

import resource

import pytest
import torch

pytestmark = pytest.mark.requires_gpu


def hand_over(protect, size=1 << 12):
    """A side stream makes tensors for the main one. Returns their addresses."""
    main, side, addresses = torch.cuda.current_stream(), torch.cuda.Stream(), []
    for step in range(3):
        with side:
            made = torch.full((size,), step, device="cuda")
        main.wait_stream(side)
        torch.cuda._sleep(5_000_000)
        made.sum()
        addresses.append(made.data_ptr())
        protect(made, main, side)
        del made
    return addresses


def test_record_stream_keeps_memory_from_being_reused_too_soon(reports):
    with reports():
        addresses = hand_over(lambda made, main, _: made.record_stream(main))
    assert addresses[1] != addresses[2]


def test_a_wait_before_the_next_use_does_as_well(reports):
    with reports():
        hand_over(lambda _, main, side: side.wait_stream(main))


MISTAKES = {
    "none": lambda *_: None,
    "its own stream": lambda made, _, side: made.record_stream(side),
    "a third stream": lambda made, *_: made.record_stream(torch.cuda.Stream()),
}


@pytest.mark.parametrize("protect", MISTAKES.values(), ids=MISTAKES)
@pytest.mark.parametrize("size", [3, 1 << 18])
def test_a_missing_record_stream_is_a_race(protect, size, reports):
    with reports("data-race") as found:
        hand_over(protect, size)
    assert "freed at test_memory.py" in found[0].message and "record_stream" in found[0].fix


@pytest.mark.parametrize("size, rules", [(64, ["data-race"]), (5000, ["data-race"]), (1 << 20, [])])
def test_a_freed_block_is_split_or_merged_within_its_pool(size, rules, reports):
    torch.cuda.empty_cache()
    with reports(*rules):
        small, side = torch.ones(1000, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with side:
            small.sum()
        del small
        torch.zeros(size, device="cuda")


def test_new_memory_may_still_be_in_use_on_the_stream_that_allocates_it(reports):
    torch.cuda.empty_cache()
    with reports("data-race"):
        torch.ones(256, device="cuda").neg_()
        fresh = torch.empty(100, device="cuda")
        with torch.cuda.Stream():
            fresh.zero_()


def test_empty_holds_poison_until_each_item_is_written(reports):
    x = torch.empty(4, 4, device="cuda", dtype=torch.int8)
    with reports():
        x[:, 1:].fill_(-1)
        x[torch.tensor([0, 1, 3], device="cuda"), 0] = -1
        assert x[:2].sum() == -8
    with reports("poison-read") as found:
        x.sum()
    assert "x (line" in found[0].message and "+ 0x8," in found[0].message


UNREAD = {
    "out": lambda x, _: torch.ones(4, 4, device="cuda", out=x),
    "random": lambda x, _: x.normal_(),
    "beta": lambda x, known: torch.addmm(x, known, known, beta=0),
    "where": lambda x, known: torch.where(known > 0, known, x),
    "masked_fill": lambda x, known: x.masked_fill(known > 0, 0),
    "masked_fill_": lambda x, known: x.masked_fill_(known > 0, 0),
    "scatter": lambda x, known: x.scatter(1, known.argsort(), known),
    "like": lambda x, _: torch.zeros_like(x),
}


@pytest.mark.parametrize("op", UNREAD.values(), ids=UNREAD)
def test_an_op_may_take_unwritten_memory_that_reaches_no_result(op, reports):
    with reports():
        result = op(torch.empty(4, 4, device="cuda"), torch.ones(4, 4, device="cuda"))
        assert result.isfinite().all()


def test_empty_takes_host_memory_only_where_it_is_written(simulated, reports):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    x = torch.empty(1 << 30, device="cuda")
    assert x[5000:6000].zero_().sum() == 0
    with reports("poison-read"):
        assert x[-1].isnan() and x[1 << 29].isnan()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 << 10  # KiB


TOO_LARGE = {
    "empty": lambda _: torch.empty(1 << 40, device="cuda"),
    "zeros": lambda _: torch.zeros(1 << 20, 1 << 16, device="cuda"),
    "broadcast": lambda x: x[:, None] + x,
    "outer sum": lambda x: x[: 1 << 18, None] + x[: 1 << 18],
    "product": lambda x: x[:, None] @ x[None],
    "contiguous": lambda x: x.expand(1 << 20, -1).contiguous(),
    "resize": lambda x: x.resize_(1 << 40),
    "arange": lambda _: torch.arange(1 << 45, device="cuda"),
}


@pytest.mark.parametrize("make", TOO_LARGE.values(), ids=TOO_LARGE)
def test_too_large_a_tensor_is_out_of_memory(make):
    x = torch.ones(1 << 20, device="cuda")
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
        make(x)
    assert torch.ones(2, device="cuda").sum() == 2


def test_what_a_resize_adds_is_unwritten(reports):
    x = torch.ones(4, device="cuda").resize_(100)
    with reports():
        assert x[:4].sum() == 4
    with reports("poison-read"):
        x.sum()
