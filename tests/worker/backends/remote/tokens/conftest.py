"""A token backend in front of the scripted server, which poses as each of the servers."""

from contextlib import ExitStack

import pytest

from tests.models import SHAPE, byte_tokenizer
from tests.worker.backends.remote.tokens.backends import token_backend
from tests.worker.backends.remote.tokens.posing import pose_as, tokenizer_with_markers


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    """A model without weights, whose generation config has a default."""
    from transformers import AutoConfig

    folder = tmp_path_factory.mktemp("files")
    tokenizer = tokenizer_with_markers()
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("llama", **SHAPE | {"vocab_size": len(tokenizer)}).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 50}')
    return folder


@pytest.fixture
def connect(scripted_engine, model_files):
    """Call it with a dialect. The requests that the backend makes while it starts are then forgotten."""
    with ExitStack() as cleanup:

        def start(dialect, **settings):
            pose_as(dialect, scripted_engine, byte_tokenizer())
            backend = cleanup.enter_context(token_backend(scripted_engine.url, dialect, model_files, **settings))
            scripted_engine.requests.clear()
            return backend

        yield start
