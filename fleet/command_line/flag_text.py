"""Text that a flag gives directly, or as @FILE."""

from pathlib import Path

from fleet.errors import InputError


def flag_text(flag: str, value: str) -> str:
    if not value.startswith("@"):
        return value
    try:
        return Path(value[1:]).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {value[1:]}, the file of {flag}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{value[1:]}, the file of {flag}, is not UTF-8 text. Save it as UTF-8.") from None
