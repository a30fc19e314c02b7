"""The ranks' notes in a real TCP store, which fails once or for good."""

import time
from unittest import mock

import pytest
import torch.distributed as dist

from fastai_distmetrics.ranks.rendezvous import Noticeboard


def new_store(port=0):
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)


def board_on(server):
    """Rank 1's of two. It holds a client, so that the server ends when the test drops it."""
    client = dist.TCPStore("127.0.0.1", server.port)
    with (
        mock.patch.multiple(dist, get_rank=lambda: 1, get_world_size=lambda: 2),
        mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: client),
    ):
        return Noticeboard()


@pytest.mark.parametrize("call", ["set", "multi_get"])
def test_one_error_from_the_store_costs_one_note(call):
    server = new_store()
    board = board_on(server)
    assert board.post("first", 30) == {1: b"first"}
    with mock.patch.object(dist.TCPStore, call, side_effect=dist.DistNetworkError("Connection reset by peer")):
        assert board.post("lost", 30) is None
    assert board.post("third", 30, read=True) == {1: b"third"}


def test_a_store_that_is_gone_is_not_waited_for_and_a_broken_connection_is_replaced():
    server = new_store()
    board, port = board_on(server), server.port
    assert board.post("first", 30) == {1: b"first"}
    del server
    start = time.monotonic()
    assert [board.post("lost", 30) for _ in range(3)] == [None] * 3
    assert time.monotonic() - start < 20
    server = new_store(port)
    assert board.post("back", 30) == {1: b"back"} and server.num_keys() >= 1
