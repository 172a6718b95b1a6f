import pytest

from tests.support.kernels import needs_card, tuned


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    return tuned(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def exact(request):
    return tuned(request.param, precision="f32")


# The interpreter multiplies with NumPy, whose order of summation depends on the shapes.
@pytest.fixture(params=["cpu", pytest.param("gpu", marks=needs_card)])
def deterministic(request):
    return tuned(request.param, deterministic=True)
