"""Describes a server to the rest of the worker, as the source of its model, and forecasts the worker's setup."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from engine.config import EngineConfig, ModelInfo
from engine.options import Options
from fleet.command_line.engine_flags import EngineFlags
from fleet.command_line.server_flags import ServerChoice, as_flag
from fleet.weights import UNRECOGNISED_SERVER
from fleet.wording import join_with_and
from worker.backends.errors import translate_engine_errors
from worker.backends.remote.connecting import forecast_template
from worker.backends.remote.launching.gpus import reserve_server_devices
from worker.backends.remote.launching.launcher import Launcher
from worker.backends.remote.url_server import UrlServer
from worker.run_weights import ModelSource

log = logging.getLogger(__name__)

_TOKENIZER_SETTINGS = ("revision", "chat_template", "max_model_len", "trust_remote_code", "hf_overrides")


@contextmanager
def server_source(
    model: str, flags: EngineFlags, choice: ServerChoice, cache: Path, stall_timeout_s: float | None = None
) -> Iterator[ModelSource]:
    """Within the block, the GPUs of a server that the worker starts are reserved."""
    _warn_of_unused_variables(flags, choice)
    config = _tokenizer_config(model, flags)
    if not choice.program:
        server = UrlServer(config, flags, choice, stall_timeout_s)
        yield ModelSource(
            model,
            load=lambda weights, commit: server.start_backend(),
            cache=cache,
            engine=choice.dialect or UNRECOGNISED_SERVER,
            are_weights_known=False,
            loading_trouble=lambda: server.trouble,
        )
        return
    launcher = Launcher(config, flags, choice, cache)
    with reserve_server_devices(choice, flags, cache) as devices:
        yield ModelSource(
            model,
            load=lambda weights, commit: launcher.start_backend(commit, devices, stall_timeout_s),
            cache=cache,
            commit=launcher.commit,
            revision=config.revision,
            engine=launcher.dialect,
            are_weights_known=launcher.are_weights_known,
        )


def forecast_server_info(model: str, flags: EngineFlags, choice: ServerChoice, cache: Path) -> ModelInfo:
    """Return the fields of a worker's `ModelInfo` that decide results. This neither starts a server nor awaits one."""
    config = _tokenizer_config(model, flags)
    blank = ModelInfo(revision="", vocab_size=0, context_tokens=0, eos_token_ids=frozenset(), defaults=Options())
    if choice.program:
        launcher = Launcher(config, flags, choice, cache)
        dialect = launcher.dialect
        info = launcher.describe(replace(blank, revision=launcher.revision(launcher.commit)))
    else:
        with translate_engine_errors():
            found = UrlServer(config, flags, choice).discover()
        dialect = found.server.dialect
        info = replace(blank, revision=found.revision)
    return replace(info, engine=dialect, template=forecast_template(dialect, config))


def _tokenizer_config(model: str, flags: EngineFlags) -> EngineConfig:
    settings = flags.engine_settings()
    with translate_engine_errors():
        return EngineConfig(model, **{name: settings[name] for name in _TOKENIZER_SETTINGS if name in settings})


def _warn_of_unused_variables(flags: EngineFlags, choice: ServerChoice) -> None:
    """A typed flag of this kind has been refused by now."""
    unused = [as_flag(name) for name in choice.unsuitable(flags.given())]
    if unused:
        log.warning("The environment sets %s, which cannot take effect with %s.", join_with_and(unused), choice.flag)
