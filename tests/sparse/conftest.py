import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from oarlock.distributed import fleet
from oarlock.testing.ranks import Ranks, _pickled_call


@pytest.fixture
def job(monkeypatch, no_gpus):
    """Runs `train` on new trainers, against new servers, and returns what each trainer returns."""

    def run(servers, trainers, train, *arguments, serve=fleet.run_server):
        holders = [socket.create_server(("127.0.0.1", 0)) for _ in range(servers)]
        ports = [str(each.getsockname()[1]) for each in holders]
        for each in holders:
            each.close()

        pickled = _pickled_call(serve, (), {})  # two threads cannot pickle one test module

        def as_server():
            port = ports[int(os.environ.pop("PADDLE_TRAINER_ID"))]
            os.environ.update(TRAINING_ROLE="PSERVER", POD_IP="127.0.0.1", PADDLE_PORT=port)
            os.environ.update(PADDLE_TRAINERS_NUM=str(trainers), WORLD_SIZE=str(trainers))
            pickle.loads(pickled)[0]()

        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as waiter:
            patch.setenv("PADDLE_PSERVERS_IP_PORT_LIST", ",".join(f"127.0.0.1:{x}" for x in ports))
            patch.setenv("OARLOCK_SECRET", "a test's")
            with Ranks(servers) as serving, Ranks(trainers) as training:
                for each in (serving, training):  # from this thread, which outlives them
                    each.run(int)
                trained = waiter.submit(training.run, train, *arguments)
                for each in as_completed([trained, waiter.submit(serving.run, as_server)]):
                    each.result()
                return trained.result()

    return run
