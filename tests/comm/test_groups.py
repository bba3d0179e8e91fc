import os
import warnings
from datetime import timedelta

import pytest
import torch

import oarlock
import oarlock.distributed as dist
from oarlock.comm.world import choose_backend


def test_what_members_and_others_see(ranks, backend):
    def on_each_rank():
        rank, world = dist.get_rank(), dist.init_parallel_env()
        assert dist.get_group() is world is dist.init_parallel_env()
        assert repr(world) == f"rank: {rank}, nranks: 3, id: 0, ranks: 0, 1, 2; name: _default_pg"
        assert dist.get_backend() == world.backend == backend.upper()

        group = dist.new_group([2, 0])
        assert dist.get_group(10) is group
        assert (group.id, group.name, group.ranks, group.nranks) == (10, "_default_pg10", [0, 2], 2)
        assert group.is_member() == (group.process_group is not None) == (rank != 1)
        assert dist.new_group().id == 11
        with pytest.raises(RuntimeError if rank == 1 else ValueError, match="not in the group"):
            dist.get_backend(group) if rank == 1 else group.get_group_rank(1)
        places = group.get_group_rank(2), group.get_global_rank(1)
        return dist.get_rank(group), dist.get_world_size(group), *places

    assert ranks(3, backend).run(on_each_rank) == [(0, 2, 1, 2), (-1, -1, -1, -1), (1, 2, 1, 2)]


def test_a_destroyed_group_is_gone(ranks, backend):
    def on_each_rank():
        group = dist.new_group()
        dist.destroy_process_group(group)
        with pytest.warns(UserWarning, match="no group with id 10"):
            assert dist.get_group(10) is None
        with pytest.raises(RuntimeError, match="has been destroyed"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(RuntimeError, match="already destroyed"):
            dist.destroy_process_group(group)
        dist.barrier()

    ranks(2, backend).run(on_each_rank)


def test_a_group_may_have_another_backend(ranks, backend):
    other = "gloo" if backend == "shm" else "shm"

    def on_each_rank():
        group, tensor = dist.new_group(backend=other), torch.ones(1)
        dist.all_reduce(tensor, group=group)
        dist.barrier()
        return dist.get_backend(group), tensor.item()

    assert ranks(2, backend).run(on_each_rank) == [(other.upper(), 2)] * 2


def test_the_backend_follows_the_hardware(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert choose_backend(["a", "a"], [None, None]) == "shm"
    assert choose_backend(["a", "b"], [None, None]) == "gloo"
    assert choose_backend(["a", "b"], ["gpu 1", "gpu 2"]) == "nccl"
    assert choose_backend(["a", "a"], ["gpu 1", "gpu 1"]) == "gloo"
    assert choose_backend(["a", "b"], ["gpu 1", None]) == "gloo"


def test_gloo_barrier_is_apart_from_the_groups(tmp_path):
    def on_each_rank():
        env = dist.ParallelEnv()
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="before gloo_barrier"):
            dist.gloo_barrier()
        for turn in range(2):
            dist.gloo_init_parallel_env(env.rank, 3, env.trainer_endpoints[0])
            assert not dist.is_initialized()
            (tmp_path / f"{turn}.{env.rank}").touch()
            dist.gloo_barrier()
            assert len(list(tmp_path.glob(f"{turn}.*"))) == 3
            dist.gloo_release()
        dist.gloo_release()
        os.environ["OARLOCK_SECRET"] = str(env.rank == 1) * 16
        with pytest.raises(oarlock.OarlockError, match="another secret"):
            dist.gloo_init_parallel_env(env.rank, 3, env.trainer_endpoints[0])

    with oarlock.testing.Ranks(3) as pool:
        pool.run(on_each_rank)


class TestPaddlesQuirksAreNotCopied:
    def test_q1_collectives_work_after_messages_between_some_members(self, ranks, backend):
        def on_each_rank():
            rank, tensor = dist.get_rank(), torch.tensor([float(dist.get_rank())])
            if rank < 2:
                (dist.send if rank else dist.recv)(tensor, 1 - rank)
            dist.all_reduce(tensor)
            return tensor.item()

        assert ranks(3, backend).run(on_each_rank) == [4] * 3

    def test_q1_a_ring_may_list_its_sends_first(self, ranks, backend):
        def on_each_rank():
            rank = dist.get_rank()
            sent, received = torch.full((2**21,), rank), torch.full((2**21,), -1)
            ops = [(dist.isend, sent, (rank + 1) % 3), (dist.irecv, received, (rank - 1) % 3)]
            for task in dist.batch_isend_irecv([dist.P2POp(*op) for op in ops]):
                task.wait()
            return received.unique().item()

        assert ranks(3, backend).run(on_each_rank) == [2, 0, 1]

    def test_q2_a_job_of_one_rank_needs_no_initialisation(self, ranks, backend):
        def on_each_rank():
            dist.destroy_process_group()
            gathered = []
            dist.all_gather(gathered, torch.tensor(5))
            dist.barrier(dist.new_group([0]))
            return gathered, dist.is_initialized()

        assert ranks(1, backend).run(on_each_rank) == [([5], True)]

    def test_q3_a_group_of_one_is_a_real_group(self, ranks, backend):
        def on_each_rank():
            group, gathered = dist.new_group([1]), []
            if group.is_member():
                dist.all_gather(gathered, torch.tensor(5), group)
            return group.rank, gathered

        assert ranks(2, backend).run(on_each_rank) == [(-1, []), (0, [5])]

    def test_q4_a_non_member_skips_every_call(self, ranks, backend):
        def on_each_rank():
            group, tensor, items = dist.new_group([1]), torch.ones(1), []
            if group.is_member():
                return
            calls = {
                (dist.all_reduce, tensor),
                *(
                    (call, tensor, 1)
                    for call in (dist.reduce, dist.broadcast, dist.send, dist.recv)
                ),
                (dist.alltoall_single, tensor, tensor),
            }
            calls = [*calls, (dist.all_gather, items, tensor), (dist.alltoall, items, [tensor])]
            calls += [(call, tensor, items) for call in (dist.gather, dist.scatter)]
            calls += [(dist.reduce_scatter, tensor, items), (dist.scatter_object_list, items)]
            calls += [(dist.all_gather_object, items, 1), (dist.broadcast_object_list, items, 1)]
            for call, *arguments in calls:
                with pytest.warns(UserWarning, match="not in the group of rank 1"):
                    assert call(*arguments, group=group) is None
            with warnings.catch_warnings(action="error"):
                dist.barrier(group)
                dist.wait(tensor, group)
            assert (tensor.item(), items) == (1, [])

        ranks(2, backend).run(on_each_rank)

    def test_q5_a_process_can_start_afresh(self, ranks, backend):
        def on_each_rank():
            old = dist.get_group()
            dist.destroy_process_group()
            assert not dist.is_initialized()
            with pytest.raises(RuntimeError, match="Call init_parallel_env"):
                dist.barrier()
            assert dist.init_parallel_env() is not old
            tensor = torch.ones(1)
            dist.all_reduce(tensor)
            return dist.is_initialized(), tensor.item()

        assert ranks(2, backend).run(on_each_rank) == [(True, 2)] * 2

    def test_q6_new_group_honours_its_timeout(self, ranks, backend):
        def on_each_rank():
            dist.barrier()
            group = dist.new_group(timeout=timedelta(seconds=1))
            if dist.get_rank() == 0:
                with pytest.raises(oarlock.CollectiveTimeoutError):
                    dist.all_reduce(torch.ones(1), group=group)
            dist.barrier()

        ranks(2, backend).run(on_each_rank)

    def test_q6_new_group_checks_its_ranks(self, ranks):
        def on_each_rank():
            for members, words in (
                ([0, 0], "more than once"),
                ([0, 2], r"\[2\]"),
                ([], "at least"),
            ):
                with pytest.raises(ValueError, match=words):
                    dist.new_group(members)

        ranks(2, "shm").run(on_each_rank)

    @pytest.mark.parametrize(("op", "expected"), [("sum", 6), ("avg", 2)])
    def test_q7_q12_reduce_leaves_the_other_ranks_alone(self, ranks, backend, op, expected):
        def on_each_rank():
            tensor = torch.full((1000,), dist.get_rank() + 1.0)
            dist.reduce(tensor, 0, op)
            return tensor.unique().item()

        assert ranks(3, backend).run(on_each_rank) == [expected, 2, 3]

    def test_q8_local_rank_is_local_and_a_cpu_has_a_device_id(self, monkeypatch):
        monkeypatch.setenv("PADDLE_TRAINER_ID", "5")
        monkeypatch.setenv("PADDLE_RANK_IN_NODE", "1")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        env = dist.ParallelEnv()
        assert (env.rank, env.local_rank, env.device_id) == (5, 1, 0)
        assert dist.wait(torch.ones(1)) is None

    def test_q9_scatter_object_list_stays_in_its_group(self, ranks, backend):
        def on_each_rank():
            group, own = dist.new_group([1, 2]), []
            if group.is_member():
                dist.scatter_object_list(own, ["a", "b"], src=2, group=group)
            return own

        assert ranks(3, backend).run(on_each_rank) == [[], ["a"], ["b"]]

    def test_q12_half_precision_and_averages_are_right(self, ranks, backend):
        def on_each_rank():
            rank = dist.get_rank()
            half, large = torch.tensor(rank + 1.0).half(), torch.tensor(60000.0).half()
            dist.all_reduce(half)
            dist.all_reduce(large, dist.ReduceOp.AVG)
            pieces, own = [torch.tensor(rank + 1.0), torch.tensor(rank + 5.0)], torch.tensor(9.0)
            dist.reduce_scatter(own, pieces, dist.ReduceOp.AVG)
            assert pieces == [rank + 1, rank + 5]
            return half.item(), large.item(), own.item()

        assert ranks(2, backend).run(on_each_rank) == [(3, 60000, 1.5), (3, 60000, 5.5)]
