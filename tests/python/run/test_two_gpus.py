"""``cuda:0`` and ``cuda:1`` in one process."""

import pytest
import torch
from torch import cuda
from torch.testing import assert_close

pytestmark = pytest.mark.requires_gpu(count=2)
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


def test_a_tensor_stays_on_its_gpu_and_cuda_means_the_current_one():
    with cuda.device(1):
        x = torch.ones(4, device="cuda")
        assert cuda.current_device() == 1 and torch.ones(1).cuda().device == SECOND
    assert (x[[0, 1]] * 2).device == x.new_zeros(1).device == x.untyped_storage().device == SECOND
    assert torch.from_dlpack(x).get_device() == 1 and x.cuda().device == FIRST
    assert "device='cuda:1'" in str(x) and cuda.can_device_access_peer(0, 1)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to(FIRST)


def test_a_stream_selects_its_gpu():
    side = cuda.Stream(1)
    with cuda.stream(side):
        assert cuda.current_device() == 1 and cuda.current_stream() == side
        assert cuda.current_stream(0) == cuda.default_stream(0)
    assert cuda.current_device() == 0 and cuda.current_stream(1) == cuda.default_stream(1)


def test_a_copy_between_gpus_follows_and_precedes_both_current_streams(reports):
    source, target = torch.ones(4, device=FIRST), torch.zeros(4, device=SECOND)
    with reports():
        target.copy_(source.mul_(2)).add_(source.to(SECOND))
        source.zero_()
        assert target.tolist() == [4] * 4


def test_waiting_for_one_gpu_does_not_wait_for_the_other(reports):
    x = torch.ones(4, device=SECOND)
    with reports("data-race") as found:
        cuda.synchronize(0)
        with cuda.Stream(1):
            x.neg_()
    assert "the default stream of GPU 1" in found[0].message


def test_gradients_return_to_their_gpus(reports):
    leaf = torch.ones(4, device=FIRST, requires_grad=True)
    with reports():
        (leaf.exp().to(SECOND)[1:] * 3).sum().backward()
        assert_close(leaf.grad, 3 * leaf.exp() * (torch.arange(4, device=FIRST) > 0))


def test_each_gpu_has_its_own_generator_and_memory():
    torch.manual_seed(0)
    before = cuda.memory_allocated(0), cuda.memory_allocated(1)
    x = torch.rand(256, device=SECOND)
    assert (cuda.memory_allocated(0), cuda.memory_allocated(1)) == (before[0], before[1] + 1024)
    assert_close(torch.rand(256, device=FIRST).cpu(), x.cpu())


def test_data_parallel_scatters_gathers_and_sums_gradients():
    layer, x = torch.nn.Linear(3, 2).cuda(), torch.rand(4, 3, device="cuda")
    out = torch.nn.DataParallel(layer, [0, 1])(x)
    out.sum().backward()
    torch.testing.assert_close(out, layer(x))
    torch.testing.assert_close(layer.weight.grad[0], x.sum(0))
