"""The message with which a worker stops when a server will take no request from it."""

from worker.backends.remote.client.errors import ServerRefusedError
from worker.backends.remote.client.faults import FailedTryError
from worker.backends.remote.server import Server

_KEY_VARIABLE = "TOKENMILL_ENGINE_API_KEY"


def explain_refusal(server: Server, fault: FailedTryError) -> ServerRefusedError:
    return ServerRefusedError(f"The server at {server.url} {fault.what}. {_advice(server, fault)}", fault.status)


def _advice(server: Server, fault: FailedTryError) -> str:
    if fault.status == 407:
        return "Check the user and the password of the proxy in HTTPS_PROXY or HTTP_PROXY."
    if fault.status == 404:
        return f"Check that it has the model {server.model}, and that the key in {_KEY_VARIABLE} may use it."
    if fault.status in (402, 429):
        return f"The account of the key in {_KEY_VARIABLE} has no credit left. Add some, or use another key."
    if server.api_key:
        return f"It refuses the key in {_KEY_VARIABLE}. Set that to a key that may use the model {server.model}."
    return f"It wants a key, and {_KEY_VARIABLE} is not set. Set that to the server's API key."
