"""A rank learns its place in the job from environment variables."""

import pytest

import oarlock.distributed as dist


def test_parallel_env_is_a_snapshot(monkeypatch):
    assert (dist.ParallelEnv().trainer_endpoints, dist.ParallelEnv().pg_timeout) == (
        [""],
        1_800_000,
    )
    variables = {"RANK": "2", "WORLD_SIZE": "4", "FLAGS_selected_gpus": "3,1"}
    for name, value in (variables | {"PADDLE_TRAINER_ENDPOINTS": "a:1,b:2"}).items():
        monkeypatch.setenv(name, value)
    env = dist.ParallelEnv()
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    assert (env.rank, env.nranks, env.dev_id, env.trainer_endpoints) == (2, 4, 3, ["a:1", "b:2"])
    assert (dist.get_rank(), dist.get_world_size()) == (3, 4)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"PADDLE_TRAINERS_NUM": "2"}, "is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "is 2"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "nowhere to meet"),
        ({"WORLD_SIZE": "2", "RANK": "1", "PADDLE_MASTER": "host"}, "form host:port"),
        ({"PADDLE_DISTRI_BACKEND": "bkcl"}, "Unknown backend 'bkcl'"),
    ],
)
def test_a_bad_environment_is_explained(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        dist.init_parallel_env()
