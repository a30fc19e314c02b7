"""Messages of any length and kind arrive whole, through small buffers on the backend's device."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fastai.vision.core import TensorPoint
from harness import run_ranks

from fastai_distmetrics.ranks import comm
from fastai_distmetrics.ranks.ranks import Ranks


def message(rank, n):
    values = torch.arange(n * (rank + 1)) % 251
    odd = [values[::3], values[:0], values[:1].expand(2, 2), torch.tensor(1j).conj(), values.bfloat16(), values > 7]
    return [*odd, TensorPoint(torch.ones(1, 2), img_size=(rank, 8)), np.asfortranarray(np.eye(3) * rank), "é" * n]


@pytest.mark.slow
def test_long_messages_go_in_bounded_pieces():
    def run(rank):
        ranks, sizes = Ranks(rank, 3), []

        def measured(real):
            def call(*args, **kwargs):
                tensors = [t for arg in args for t in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(t)]
                sizes.append(sum(tensor.nbytes for tensor in tensors))
                return real(*args, **kwargs)

            return call

        names = ("all_gather", "broadcast", "all_reduce")
        with mock.patch.multiple(dist, **{name: measured(getattr(dist, name)) for name in names}):
            with mock.patch.object(comm, "_BUFFERS", 2**15):
                for lengths in ([1, 1, 1], [1, 9000, 1], [9000, 1, 40_001], [400, 400, 400]):
                    for sender, got in enumerate(ranks.gather("test", message(rank, lengths[rank]))):
                        for a, b in zip(got, message(sender, lengths[sender]), strict=True):
                            assert type(a) is type(b) and (torch.equal(a, b) if torch.is_tensor(a) else np.all(a == b))
                        assert got[6].img_size == (sender, 8)
                counts = torch.arange(30_000).view(100, 300).t()
                assert torch.equal(ranks.sum(counts * rank), counts * 3)
        return max(sizes), len(sizes)

    for largest, n in run_ranks(3, run):
        assert largest <= 2**15 and n > 50


@pytest.mark.parametrize(
    ("backend", "config", "device"),
    [
        ("gloo", "cpu:gloo,cuda:gloo", "cpu"),
        ("nccl", "cuda:nccl", "cuda:1"),
        ("undefined", "cpu:gloo,cuda:nccl", "cuda:1"),
        ("xccl", "xpu:xccl", "xpu:2"),
    ],
)
def test_the_backend_decides_the_device(backend, config, device):
    tensor = mock.Mock()
    with (
        mock.patch.multiple(dist, get_backend=lambda: backend, get_backend_config=lambda: config),
        mock.patch("torch.cuda.current_device", lambda: 1),
        mock.patch("torch.xpu.current_device", lambda: 2),
    ):
        comm._staged(tensor)
    tensor.to.assert_called_once_with(torch.device(device))
