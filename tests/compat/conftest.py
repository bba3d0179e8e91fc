import pytest
from building import fresh

import oarlock.fluid as fluid


@pytest.fixture(autouse=True)
def exe():
    with fresh():
        yield fluid.Executor(fluid.CPUPlace())
