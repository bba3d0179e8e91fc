"""Remote calls between real workers."""

import operator
import os
import sys
import threading
import time

import pytest
import torch

import oarlock.distributed as dist
from oarlock.distributed import rpc
from oarlock.testing import Ranks


@pytest.fixture
def on_first_worker(ranks):
    """Runs a function on `w0`, while `w1` and `w2` serve."""

    def on_each_rank(function):
        rpc.init_rpc(f"w{dist.get_rank()}")
        if dist.get_rank() == 0:
            function()
        rpc.shutdown()

    return lambda function: ranks(3).run(on_each_rank, function)


def test_workers_know_each_other(on_first_worker):
    @on_first_worker
    def _():
        workers = rpc.get_all_worker_infos()
        assert [(x.name, x.rank, x.ip) for x in workers] == [
            (f"w{x}", x, "127.0.0.1") for x in range(3)
        ]
        assert repr(workers[0]) == f"{{name: w0, rank: 0, ip: 127.0.0.1, port: {workers[0].port}}}"
        assert [rpc.rpc_sync(x.name, rpc.get_current_worker_info) for x in workers] == workers
        with pytest.raises(IndexError, match="w22"):
            rpc.rpc_sync("w22", print)


def test_closures_and_nested_calls(on_first_worker):
    @on_first_worker
    def _():
        def relay(hops):
            me = rpc.get_current_worker_info()
            return [
                me.name,
                *(rpc.rpc_sync(f"w{(me.rank + 1) % 3}", relay, [hops - 1]) if hops else ()),
            ]

        assert rpc.rpc_sync("w1", relay, kwargs={"hops": 4}) == ["w1", "w2", "w0", "w1", "w2"]


def test_calls_run_side_by_side(on_first_worker):
    @on_first_worker
    def _():
        rpc.rpc_sync("w1", lambda: setattr(rpc, "test_gate", threading.Barrier(20)))
        futures = [rpc.rpc_async("w1", lambda: rpc.test_gate.wait()) for _ in range(20)]
        assert sorted(each.wait() for each in futures) == list(range(20))
        futures = [rpc.rpc_async("w2", operator.neg, [x]) for x in range(500)]
        assert [each.wait() for each in futures] == [-x for x in range(500)]


def test_tensors_arrive_whole_and_writable(on_first_worker):
    @on_first_worker
    def _():
        big = torch.randn(300, 1001)
        tensors = [big, big.T, big[5, 3], big[:0], big.bfloat16(), big > 0, big[:9].to_sparse()]
        tensors += [torch.complex(big, big).conj(), big[0].expand(3, -1), torch.arange(3)[1:]]
        torch.testing.assert_close(
            rpc.rpc_sync("w1", lambda x: x, [tensors]), tensors, rtol=0, atol=0
        )
        assert rpc.rpc_sync("w1", torch.Tensor.add_, [torch.ones(2), 1]).tolist() == [2, 2]
        layer = rpc.rpc_sync("w1", torch.nn.Linear, (2, 3))
        assert isinstance(layer.weight, torch.nn.Parameter)
        future = rpc.rpc_async("w1", torch.sum, [ones := torch.ones(10**6)])
        ones.zero_()
        assert future.wait() == 10**6


def test_q18_an_error_is_raised_at_the_caller_and_both_live_on(on_first_worker):
    @on_first_worker
    def _():
        def divide():
            return 1 / 0

        with pytest.raises(ZeroDivisionError, match=r"(?s)On worker 'w1'.*in divide"):
            rpc.rpc_async("w1", divide).wait()
        with pytest.raises(RuntimeError, match="SystemExit: 3"):
            rpc.rpc_sync("w1", sys.exit, [3])
        with pytest.raises(TypeError, match="pickle"):
            rpc.rpc_sync("w1", threading.Lock)
        with pytest.raises(TypeError, match="pickle"):
            rpc.rpc_sync("w1", print, [threading.Lock()])
        assert rpc.rpc_sync("w1", abs, [-1]) == 1


def test_q18_a_timeout_may_be_a_fraction_and_its_answer_goes_to_nobody(on_first_worker):
    @on_first_worker
    def _():
        with pytest.raises(TimeoutError, match="'w1'"):
            rpc.rpc_sync("w1", lambda: time.sleep(0.5) or "late", timeout=0.05)
        assert rpc.rpc_sync("w1", lambda: time.sleep(0.6) or "own", timeout=30.5) == "own"


def test_a_message_past_the_limit_is_refused(on_first_worker):
    @on_first_worker
    def _():
        with pytest.raises(ValueError, match="Send it in pieces"):
            rpc.rpc_sync("w1", len, [torch.empty(2**31 + 1, dtype=torch.uint8)])
        with pytest.raises(ValueError, match="Send it in pieces"):
            rpc.rpc_sync("w1", lambda: torch.empty(2**31 + 1, dtype=torch.uint8))


def test_a_dead_worker_is_an_error_and_does_not_hold_up_shutdown(tmp_path):
    def on_each_rank():
        rpc.init_rpc(f"w{dist.get_rank()}")
        if dist.get_rank() == 0:
            # It drops its sockets as a dead one does, but gives the pool no cause to stop us.
            with pytest.raises(ConnectionError, match="Worker 'w1'"):
                rpc.rpc_sync("w1", os.execlp, ["sleep", "sleep", "1"])
            with pytest.raises(ConnectionError, match="Worker 'w1'"):
                rpc.rpc_sync("w1", print)
        rpc.shutdown()
        (tmp_path / str(dist.get_rank())).touch()

    with Ranks(2) as pool, pytest.raises(RuntimeError, match="Rank 1"):
        pool.run(on_each_rank)
    assert os.listdir(tmp_path) == ["0"]


def test_a_repeated_name_is_refused_everywhere(ranks):
    def on_each_rank():
        with pytest.raises(ValueError, match="2 workers are called 'w0'"):
            rpc.init_rpc(f"w{dist.get_rank() % 2}")

    ranks(3).run(on_each_rank)


def test_a_class_that_comes_home_is_left_as_it_is(on_first_worker):
    @on_first_worker
    def _():
        class CountedError(Exception):
            count = 0

        def fail():
            raise CountedError(torch.ones(2))

        def late(function):
            time.sleep(0.2)
            return function()

        futures = [rpc.rpc_async("w1", late, [each]) for each in (CountedError, fail)]
        CountedError.count = 5
        assert type(futures[0].wait()) is CountedError
        with pytest.raises(CountedError, match=r"1\., 1\."):
            futures[1].wait()
        assert CountedError.count == 5


def test_workers_with_different_secrets_all_say_so(ranks):
    def on_each_rank():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OARLOCK_SECRET", "aab"[dist.get_rank()])
            with pytest.raises(ConnectionError, match="another secret"):
                rpc.init_rpc(f"w{dist.get_rank()}")

    ranks(3).run(on_each_rank)
