"""Passwords that stand unescaped in a server's URL: making them work, and keeping them out of messages."""

import re
from urllib.parse import quote

_HOST = r"(?:\[[^\]@/]*\]|[^@/?#:,\[\]]*)(?::\d*)?"
_QUERY = r"\?(?:\w+=[^&]*(?:&|$))*"
_HOSTS_PATH_AND_QUERY = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/[^?#]*)?(?:{_QUERY})?")
_DELIMITER = re.compile(r"[@/?#\[\]]")


def escape_password(url: str) -> str:
    """Percent-encode the characters in the user and the password that a parser would take for the end of them.

    They end at the first @ that is followed by something that can be the rest of a URL.
    """
    scheme, separator, rest = url.partition("://")
    end = _end_of_credentials(rest)
    credentials = _DELIMITER.sub(lambda match: quote(match.group(), safe=""), rest[:end])
    return f"{scheme}{separator}{credentials}{rest[end:]}"


def describe_cause(url: str, error: object) -> str:
    """The first line of a library's error about this URL, unless that might show a part of the password."""
    _, _, rest = escape_password(url).partition("://")
    _, _, path_and_query = rest.partition("/")
    path, _, _ = path_and_query.partition("?")
    # In user:a@b/c@host, the password is either "a" or "a@b/c". It is read as the first, so errors name the host b.
    if "@" in path:
        return "If the password has an @ or a /, write it as %40 or %2F."
    first_line, _, _ = str(error).strip().partition("\n")
    return first_line


def _end_of_credentials(rest: str) -> int:
    """The position of the @ that ends the user and the password, or 0 if there is none."""
    if _HOSTS_PATH_AND_QUERY.fullmatch(rest):
        return 0
    for at_sign in re.finditer("@", rest):
        if _HOSTS_PATH_AND_QUERY.fullmatch(rest, at_sign.end()):
            return at_sign.start()
    return 0
