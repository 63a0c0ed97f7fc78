"""The `producer` command."""

from fleet.command_line.terminal import new_app, run_app
from producer.commands import control, reading, submitting

app = new_app("Turn a file of prompts into a dataset.")
for commands in (submitting, reading, control):
    app.add_typer(commands.app)


def main() -> None:
    run_app(app, "producer")
