import threading
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import httpx2
import openai
import pytest
import scripting
import tiny

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.server.access import bind_socket
from flashstream.server.app import ServerSettings
from flashstream.server.footprint import get_server_overhead
from flashstream.server.serve import open_server

TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }} <tool_call>{% endif %}"
    "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.a }}{% endfor %}"
) + tiny.TEMPLATE


@pytest.fixture(scope="session")
def served_store(build_once):
    """The store of `client`, beside its checkpoint `tiny`. A module may override it."""

    def build(directory):
        source = tiny.save_checkpoint(tiny.make_model("llama").bfloat16(), directory / "tiny")
        (source / "chat_template.jinja").write_text(TEMPLATE)
        convert(str(source), directory / "store", "none")

    return build_once("served store", build) / "store"


@pytest.fixture(scope="session")
def get_marker_store(build_once):
    def get_store(family, **changes):
        build = partial(scripting.create_marker_store, family=family, **changes)
        return build_once(("marker store", family, changes), build) / "store"

    return get_store


@pytest.fixture(scope="session")
def marker_store(get_marker_store):
    return get_marker_store("llama", max_position_embeddings=65536, num_hidden_layers=1)


@contextmanager
def run_server(model, key=None, origins=()):
    """Yield an OpenAI client that also has `model` as `served`, and the log lines as `log`."""
    log = []
    with (
        bind_socket("127.0.0.1", 0, key) as listener,
        open_server(
            model, ServerSettings("tiny", api_key=key, origins=origins), print, log.append
        ) as server,
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0) as client:
                client.served, client.log = model, log
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="package")
def get_shared_client():
    """Start one server for each store, which all of this package's modules share."""

    def start_server(store):
        model = flashstream.load(store, threads=1, sequences=4, reserve=get_server_overhead(4))
        return cleanup.enter_context(run_server(cleanup.enter_context(model)))

    with ExitStack() as cleanup:
        yield cache(start_server)


@pytest.fixture
def client(get_shared_client, served_store):
    return get_shared_client(served_store)


@pytest.fixture
def http_client(client):
    with httpx2.Client(base_url=client.base_url, trust_env=False, timeout=120) as http_client:
        yield http_client


@pytest.fixture
def serve():
    with ExitStack() as cleanup:
        yield lambda *arguments: cleanup.enter_context(run_server(*arguments))
