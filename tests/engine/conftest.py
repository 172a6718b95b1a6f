import functools

import pytest

from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a tiny model of an architecture."""
    return functools.cache(lambda name="llama": tiny_model(tmp_path_factory.mktemp("models") / f"{name}.gguf", name))


@pytest.fixture(params=[False, True], ids=["lockstep", "queued"])
def queued(request):
    return request.param
