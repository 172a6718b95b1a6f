import pytest

from tests.support.kernels import needs_card


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_card)])
def device(request):
    return request.param
