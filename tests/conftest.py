import pytest


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param
