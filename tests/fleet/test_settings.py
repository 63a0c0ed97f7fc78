import pytest

from fleet.command_line.terminal import visible
from fleet.settings import masked


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:secret@host:6379/0", "redis://:***@host:6379/0"),
        ("postgresql://me:s@c/r:t@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me@host/db?password=secret&x=1", "postgresql://me@host/db?password=***&x=1"),
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db"),
    ],
)
def test_passwords_are_masked(url, shown):
    assert masked(url) == shown


def test_control_characters_are_shown_and_not_obeyed():
    assert visible("a\x1b[2J\0\r\n\t[bold]é") == "a\\x1b[2J\\x00\\r\n\t[bold]é"
