import pytest

import oarlock
import oarlock.distributed as dist


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        (oarlock, "DataParallel", "It is oarlock.distributed.DataParallel"),
        (oarlock, "to_tensor", "use torch.tensor"),
        (oarlock, "matmul", "PyTorch's"),
        (dist, "get_wolrd_size", "Did you mean 'get_world_size'"),
        (dist.fleet, "distributed_model", "Use oarlock.distributed.DataParallel"),
        (dist.fleet, "utils", "has no 'utils'. docs/from-paddle.md lists"),
    ],
)
def test_a_name_of_paddles_says_what_takes_its_place(module, name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(module, name)


@pytest.mark.parametrize("name", ["hybrid_configs", "sharding", "sharding_configs"])
def test_fleets_collective_settings_point_to_to_static(name):
    with pytest.raises(ValueError, match=f"For {name}, use to_static"):
        setattr(dist.fleet.DistributedStrategy(), name, {})
