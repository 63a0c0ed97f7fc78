"""Recognising the server at a URL, and finding the model among its own."""

import pytest

from benchmarks.servers.scripted_engine import Reply
from engine.config import EngineConfig
from fleet.command_line.engine_flags import EngineFlags
from fleet.command_line.server_flags import choose_server
from fleet.errors import InputError, UnavailableError
from worker.backends.remote.url_server import UrlServer


def url_server(url, model="scripted", **flags):
    flags = EngineFlags(engine_url=url, **flags)
    return UrlServer(EngineConfig(model), flags, choose_server(flags.given()))


def list_models(engine, *cards):
    engine.routes["/v1/models"] = lambda request: {"data": list(cards)}


@pytest.mark.parametrize(
    ("owner", "dialect"), [("vllm", "vllm"), ("sglang", "sglang"), ("llamacpp", "llama.cpp"), ("system", "openai")]
)
def test_the_owner_of_the_models_tells_the_dialect(scripted_engine, owner, dialect):
    scripted_engine.owned_by = owner
    found = url_server(scripted_engine.url.removesuffix("/v1")).discover()
    assert (found.server.url, found.server.dialect, found.revision) == (scripted_engine.url, dialect, "server:scripted")
    assert url_server(scripted_engine.url, engine_dialect="openai").discover().server.dialect == "openai"
    assert not scripted_engine.requests


def test_transformers_is_known_by_its_routes(scripted_engine):
    scripted_engine.routes["/openapi.json"] = lambda request: {"paths": {"/load_model": {}, "/reset": {}}}
    assert url_server(scripted_engine.url).discover().server.dialect == "transformers"


def test_v1_is_added_after_the_path_of_a_proxy(scripted_engine):
    scripted_engine.routes["/proxy/v1/models"] = lambda request: [{"id": "scripted"}]
    proxy = scripted_engine.url.replace("/v1", "/proxy")
    assert url_server(proxy).discover().server.url == f"{proxy}/v1"


@pytest.mark.parametrize("status", [403, 404])
def test_an_api_that_lists_no_models_is_known_by_its_chat_route(scripted_engine, status):
    scripted_engine.routes["/v1/models"] = lambda request: Reply(status=status)
    scripted_engine.script = lambda request: Reply(status=400, body="messages is empty")
    assert url_server(scripted_engine.url, "any").discover().server.model == "any"
    assert [request.body["messages"] for request in scripted_engine.requests] == [[]]


def test_a_url_without_an_api_is_refused(scripted_engine):
    scripted_engine.script = lambda request: Reply(status=404, body={"detail": "Not Found"})
    with pytest.raises(InputError) as raised:
        url_server(scripted_engine.url.replace("/v1", "/wrong")).start_backend()
    assert raised.value.code == "engine_not_found"


@pytest.mark.parametrize("listed", ["Qwen3-4B-Q4_K_M.gguf", "/models/qwen3-4b", "Qwen/Qwen3-4B-GGUF:Q8_0"])
def test_a_name_may_differ_in_its_folder_and_its_file_format(scripted_engine, listed):
    list_models(scripted_engine, {"id": listed}, {"id": "Qwen3-4B-Instruct"})
    assert url_server(scripted_engine.url, "Qwen/Qwen3-4B").discover().server.model == listed


@pytest.mark.parametrize("listed", [["Qwen3-4B-Instruct"], ["qwen3-4b:thinking"], ["a/Qwen3-4B", "b/Qwen3-4B"]])
def test_another_model_is_refused_with_the_names_that_the_server_has(scripted_engine, listed):
    list_models(scripted_engine, *({"id": name} for name in listed))
    with pytest.raises(InputError, match=f"It lists {' and '.join(listed)}\\.") as raised:
        url_server(scripted_engine.url, "Qwen/Qwen3-4B").discover()
    assert raised.value.code == "engine_lacks_model"


def test_engine_model_may_name_an_unlisted_model_only_if_the_api_could_have_one(scripted_engine):
    server = url_server(scripted_engine.url, engine_model="alias")
    scripted_engine.replies.extend([Reply(status=400), Reply(status=404, body={"detail": "Not Found"})])
    assert server.discover().revision == "server:alias"
    with pytest.raises(InputError, match="no model called alias"):
        server.discover()
    scripted_engine.owned_by = "llamacpp"  # It would answer to any name.
    with pytest.raises(InputError, match="no model called alias"):
        server.discover()


def test_the_revision_changes_with_what_the_server_tells_of_its_weights(scripted_engine):
    revisions = set()
    for facts in ({}, {"root": "/a"}, {"root": "/b"}, {"meta": {"size": 1}}, {"meta": {"size": 2}}):
        list_models(scripted_engine, {"id": "scripted", **facts})
        revisions.add(url_server(scripted_engine.url).discover().revision)
    assert len(revisions) == 5


def test_a_refused_key_ends_the_start_without_showing_the_key(scripted_engine, monkeypatch):
    scripted_engine.api_key = "right"
    monkeypatch.setenv("TOKENMILL_ENGINE_API_KEY", "sk-wrong-0123456789")
    with pytest.raises(UnavailableError, match="refuses the key in TOKENMILL_ENGINE_API_KEY") as raised:
        url_server(scripted_engine.url).start_backend()
    assert raised.value.code == "engine_refused"
    assert "sk-wrong" not in str(raised.value)


def test_a_flag_that_needs_token_ids_is_refused_without_them(scripted_engine):
    with pytest.raises(InputError, match="--max-model-len can take effect only if the worker renders the prompts"):
        url_server(scripted_engine.url, max_model_len=100).start_backend()
