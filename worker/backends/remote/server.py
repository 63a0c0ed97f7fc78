"""`Server`, the operator's description of the HTTP server through which a worker generates."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit, urlunsplit

from fleet.url_passwords import escape_password

Dialect = Literal["vllm", "sglang", "llama.cpp", "transformers", "openai"]
"""Which fields a server understands. "openai" stands for any server that is not recognised."""


@dataclass(frozen=True, slots=True)
class Caps:
    """The values of --concurrency, --requests-per-minute and --tokens-per-minute. None means no cap."""

    concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None


@dataclass(frozen=True, slots=True)
class Server:
    """Where a server is, and how to speak to it."""

    url: str = field(repr=False)
    """The base of its OpenAI API without a slash at the end, such as http://127.0.0.1:8000/v1.

    A user, a password and a query are moved from here to `credentials` and `query`, so the URL is safe to show.
    """
    model: str
    """The name by which the server knows the model."""
    dialect: Dialect = "openai"
    api_key: str | None = field(default=None, repr=False)
    caps: Caps = Caps()
    stall_timeout_s: float | None = None
    """The value of --stall-timeout."""
    is_supervised: bool = False
    """Whether the worker has started the server, and so restarts it when it hangs."""
    credentials: str = field(default="", repr=False)
    """The percent-encoded `user:password` of the operator's URL."""
    query: str = field(default="", repr=False)
    """The query of the operator's URL, which goes with every request."""

    def __post_init__(self) -> None:
        parts = urlsplit(escape_password(self.url))
        credentials, _, host = parts.netloc.rpartition("@")
        object.__setattr__(self, "url", urlunsplit((parts.scheme, host, parts.path.rstrip("/"), "", "")))
        object.__setattr__(self, "credentials", credentials or self.credentials)
        object.__setattr__(self, "query", parts.query or self.query)
        # A key that was read from a file often ends with a newline.
        object.__setattr__(self, "api_key", (self.api_key or "").strip() or None)

    @property
    def root_url(self) -> str:
        """The base of the routes that are the server's own, such as /health and /tokenize."""
        return self.url.removesuffix("/v1")
