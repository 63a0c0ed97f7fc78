"""The hidden `worker` commands with which the producer asks about a model. None of them loads its weights."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from engine.errors import RequestError
from fleet.command_line.engine_flags import EngineFlags, Model
from fleet.command_line.flag_groups import with_flags
from fleet.settings import model_name
from worker.backends.local_engine import translate_engine_errors

if TYPE_CHECKING:
    from engine.config import EngineConfig
    from engine.options import Options
    from engine.prompts import Prompt

app = typer.Typer()


@app.command(hidden=True)
@with_flags(EngineFlags)
def measure(flags: EngineFlags, model: Model) -> None:
    """Print the model's context length, and then the tokens of each request on stdin."""
    from engine.token_counter import TokenCounter

    with translate_engine_errors():
        token_counter = TokenCounter(_config(flags, model))
    print(token_counter.context_tokens)
    _answer_requests(token_counter.tokens)


@app.command(hidden=True)
@with_flags(EngineFlags)
def render(flags: EngineFlags, model: Model) -> None:
    """Print the prompt of each request on stdin, as the model would see it."""
    from engine.token_counter import TokenCounter

    with translate_engine_errors():
        token_counter = TokenCounter(_config(flags, model))
    _answer_requests(lambda prompt, options: token_counter.describe(prompt, options)._asdict())


@app.command(hidden=True)
@with_flags(EngineFlags)
def describe(flags: EngineFlags, model: Model) -> None:
    """Print the revision, the precision and the chat template that `worker start` would generate with."""
    from engine.forecast import forecast_model_info
    from fleet.store.model_version import setup_of

    with translate_engine_errors():
        info = forecast_model_info(_config(flags, model))
    print(json.dumps(setup_of(info)))


@app.command(hidden=True)
@with_flags(EngineFlags)
def tokenizer(flags: EngineFlags, model: Model) -> None:
    """Print the tokenizer as transformers builds it, which may differ from the model's tokenizer.json."""
    from engine.text.tokenizer_loading import serialize_tokenizer

    with translate_engine_errors():
        print(json.dumps(serialize_tokenizer(_config(flags, model))))


def _config(flags: EngineFlags, model: str) -> "EngineConfig":
    from engine.config import EngineConfig

    return EngineConfig(model_name(model), **flags.engine_settings())


def _answer_requests(answer: Callable[["Prompt", "Options"], object]) -> None:
    """Print a JSON line for each request on stdin: its answer, or its error."""
    from fleet.protocol.jobs import Request

    for line in sys.stdin.buffer:
        request = Request.loads(line.decode())
        try:
            print(json.dumps(answer(request.prompt, request.options)))
        except RequestError as error:
            print(json.dumps({"code": error.code, "message": str(error)}))
