"""Reads --engine-url as people type it. No message here quotes the URL, since it may hold a secret."""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

from fleet.errors import InputError

_ROUTE = re.compile(r"/(chat/completions|completions|responses|models)$")
_VERSION = re.compile(r"/v\d+\w*$")
_API_VERSION_QUERY = re.compile(r"api-version=[\w.-]+")
"""Azure needs this query. Any other might be a key."""
_EXAMPLE = "such as http://localhost:8000/v1"


def possible_api_urls(typed: str) -> tuple[str, ...]:
    """Return the URLs at which the server's OpenAI API may begin, with the likeliest first."""
    parts = _split(typed.strip())
    origin = f"{parts.scheme}://{parts.netloc}"
    path, routes_removed = _ROUTE.subn("", parts.path.rstrip("/"))
    if _VERSION.search(path) or (routes_removed and path):
        paths = [path]
    elif path:
        paths = [path, f"{path}/v1"]
    else:
        paths = ["/v1", ""]
    query = f"?{parts.query}" if parts.query else ""
    return tuple(f"{origin}{path}{query}" for path in paths)


def _split(url: str) -> SplitResult:
    if "@" in url:
        raise _refusal("must not hold a user or a password. Put the key in the variable TOKENMILL_ENGINE_API_KEY")
    _, _, query = url.partition("?")
    if "#" in url or (query and not _API_VERSION_QUERY.fullmatch(query)):
        raise _refusal("may have no # and no query but api-version. Put a key in the variable TOKENMILL_ENGINE_API_KEY")
    has_scheme = "://" in url
    try:
        parts = urlsplit(url if has_scheme else f"http://{url}")
        has_usable_port = parts.port != 0
    except ValueError:
        raise _refusal(f"has a host or a port that is not valid. Give a URL {_EXAMPLE}") from None
    is_one_word = url.isprintable() and " " not in url
    if parts.scheme not in ("http", "https") or not parts.hostname or not has_usable_port or not is_one_word:
        raise _refusal(f"must be an http or https URL, {_EXAMPLE}")
    if not has_scheme and parts.port in (None, 443) and _is_domain_name(parts.hostname):
        return parts._replace(scheme="https")
    return parts


def _is_domain_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." in host
    return False


def _refusal(problem: str) -> InputError:
    return InputError(f"--engine-url {problem}.", code="invalid_setting")
