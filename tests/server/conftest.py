import pytest

import nybble
from tests.support.models import VOCABULARY, tiny_model
from tests.support.vocabulary import CONTROL, vocabulary_metadata

pytest.importorskip("fastapi")

HARMONY = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>"]
LLAMA = ["<|start_header_id|>", "<|python_tag|>", "<|eom_id|>"]


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    vocabulary = vocabulary_metadata(VOCABULARY, control=[*CONTROL, *HARMONY, *LLAMA])
    return tiny_model(
        tmp_path_factory.mktemp("server") / "tiny.gguf", settings={"context_length": 1024}, metadata=vocabulary
    )


@pytest.fixture(scope="package")
def llm(model):
    with nybble.load(model, "reference", precision="f32", kv_type="f32") as llm:
        yield llm


@pytest.fixture(scope="package")
def served(llm):
    from tests.support.server import serving

    with serving(llm) as served:
        yield served
