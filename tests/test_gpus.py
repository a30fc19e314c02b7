"""The simulated GPU refuses what a real one does, so the other `cuda` tests can fail on it. These pass on both."""

import pytest
import torch
import torch.distributed as dist
from gpus import GPU, gpu, no_host_reads
from harness import run_ranks

pytestmark = pytest.mark.cuda


def test_tensors_on_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=GPU) + torch.ones(2)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_wait_for_the_device_is_noticed(wait):
    x = torch.ones(2, device=GPU)
    with no_host_reads():
        doubled = x * 2
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(doubled)


def test_the_device_has_its_own_generator():
    host, device = torch.get_rng_state(), gpu.get_rng_state()
    first = torch.rand(3, device=GPU)
    assert torch.equal(torch.get_rng_state(), host) and not torch.equal(torch.rand(3, device=GPU), first)
    gpu.set_rng_state(device)
    assert torch.equal(torch.rand(3, device=GPU), first)


@pytest.mark.cuda(gpus=2)
def test_collectives_take_only_the_devices_tensors():
    def run(rank):
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        total = torch.full((1,), rank + 1, device=GPU)
        dist.all_reduce(total)
        return total.device.index, total.item()

    assert run_ranks(2, run, backend="gpu") == [(0, 3), (1, 3)]
