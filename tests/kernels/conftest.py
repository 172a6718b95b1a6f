import pytest

from tests.support.kernels import tuned


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    return tuned(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def exact(request):
    return tuned(request.param, precision="f32")
