"""Reads the value of a flag that takes a text, or either a text or @FILE."""

import os
from pathlib import Path

from fleet.errors import InputError


def typed_text(flag: str, value: str) -> str:
    """Return the text that was typed. Bytes that the locale could not decode are read as UTF-8."""
    has_undecoded_bytes = any("\udc80" <= character <= "\udcff" for character in value)
    if not has_undecoded_bytes:
        return value
    try:
        return os.fsencode(value).decode()
    except UnicodeError:
        message = f"The value of {flag} is not UTF-8 text. Set the terminal to UTF-8, and type it again."
        raise InputError(message, code="invalid_argument") from None


def flag_text(flag: str, value: str) -> str:
    if not value.startswith("@"):
        return typed_text(flag, value)
    path = value.removeprefix("@")
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}, the file of {flag}: {error.strerror}.", code="unreadable_file") from None
    except RuntimeError:
        message = f"Cannot read {path}, the file of {flag}: No such user."
        raise InputError(message, code="unreadable_file") from None
    except UnicodeDecodeError:
        message = f"{path}, the file of {flag}, is not UTF-8 text. Save it as UTF-8."
        raise InputError(message, code="unreadable_file") from None
