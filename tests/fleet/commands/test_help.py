"""What `fleet --help` shows."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from fleet.cli import app


@pytest.mark.parametrize("name", get_command(app).commands)
def test_each_command_has_a_description_and_an_example(name):
    assert get_command(app).commands[name].help
    shown = CliRunner().invoke(app, [name, "--help"])
    assert shown.exit_code == 0
    _, _, examples = shown.output.partition("Example")
    assert f"fleet {name}" in examples
