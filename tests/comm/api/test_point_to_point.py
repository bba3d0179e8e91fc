import time

import pytest
import torch

import oarlock.distributed as dist

LARGER_THAN_A_RING = 700_001


def test_messages_arrive_in_the_order_sent(ranks, backend):
    def on_each_rank():
        sizes = [0, 1, 131_008, 131_072, LARGER_THAN_A_RING, 3, 65_535] * 3
        messages = [torch.arange(size, dtype=torch.int32) + i for i, size in enumerate(sizes)]
        if dist.get_rank() == 0:
            for task in [dist.isend(message, 1) for message in messages]:
                task.wait()
            return
        for message in messages:
            received = torch.empty_like(message)
            assert dist.recv(received, 0).is_sync()
            assert torch.equal(received, message)

    ranks(2, backend).run(on_each_rank)


def test_a_send_goes_on_while_its_sender_is_in_a_collective(ranks, backend):
    def on_each_rank():
        tensor = torch.full((LARGER_THAN_A_RING,), float(dist.get_rank()))
        if dist.get_rank() == 1:
            dist.isend(tensor, 0)  # the task is dropped
        else:
            dist.recv(tensor, 1)
        dist.barrier()
        return tensor.min().item()

    assert ranks(2, backend).run(on_each_rank) == [1, 1]


def test_a_receive_completes_without_being_awaited(ranks, backend):
    def on_each_rank():
        tensor = torch.full((LARGER_THAN_A_RING, 2), float(dist.get_rank()))[:, 0]
        if dist.get_rank() == 1:
            dist.barrier()
            dist.send(tensor, 0)
            return
        task = dist.irecv(tensor, 1)
        assert not task.is_completed()
        dist.barrier()
        while not task.is_completed():
            time.sleep(0.001)
        assert tensor.min() == 1

    ranks(2, backend).run(on_each_rank)


def test_tags_overtake_each_other(ranks, backend):
    def on_each_rank():
        sizes = {1: LARGER_THAN_A_RING, 2: 5, 3: 0, 4: LARGER_THAN_A_RING}
        messages = {tag: torch.full((size,), tag) for tag, size in sizes.items()}
        if dist.get_rank() == 0:
            for work in [torch.distributed.isend(m, 1, tag=tag) for tag, m in messages.items()]:
                work.wait()
            return
        for tag in (4, 2, 1, 3):
            received = dist.GroupCollective().recv(torch.zeros_like(messages[tag]).view(-1), 0, tag)
            assert torch.equal(received, messages[tag])

    ranks(2, backend).run(on_each_rank)


def test_receive_from_anyone(ranks, backend):
    def on_each_rank():
        collective, rank = dist.GroupCollective(), dist.get_rank()
        if rank:
            collective.send(torch.tensor(rank), 0, tag=7)
        heard = [] if rank else [collective.recv(torch.tensor(0), tag=7).item() for _ in range(2)]
        collective.barrier()
        return sorted(heard)

    assert ranks(3, backend).run(on_each_rank)[0] == [1, 2]


def test_a_rank_may_send_to_itself(ranks, backend):
    def on_each_rank():
        rank, received = dist.get_rank(), torch.zeros(2)
        task = dist.irecv(received, rank)
        assert not task.is_completed()
        dist.send(torch.ones(2), rank)
        assert task.wait()
        assert received.tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="that it has not sent"):
            dist.recv(received, rank)
        dist.send(torch.ones(3), rank)
        with pytest.raises(RuntimeError, match=r"float32\[3\] but expects float32\[2\]"):
            dist.recv(received, rank)

    ranks(2, backend).run(on_each_rank)
