"""Reads the value of a flag that takes either a text or @FILE."""

from pathlib import Path

from fleet.errors import InputError


def flag_text(flag: str, value: str) -> str:
    if not value.startswith("@"):
        return value
    path = value.removeprefix("@")
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}, the file of {flag}: {error.strerror}.", code="unreadable_file") from None
    except UnicodeDecodeError:
        message = f"{path}, the file of {flag}, is not UTF-8 text. Save it as UTF-8."
        raise InputError(message, code="unreadable_file") from None
