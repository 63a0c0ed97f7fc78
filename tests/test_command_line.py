"""What the three commands share: --version, and the engine's flags."""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest
import typer

from fleet.command_line.terminal import as_command
from producer import Client, InputError, Settings

ROWS = [{"prompt": "a", "max_tokens": 2}]


@pytest.mark.parametrize("program", ["producer", "worker", "fleet"])
def test_each_command_tells_its_version(site, program):
    assert site.run(program, "--version").stdout == f"tokenmill {version('tokenmill')}\n"


def test_run_gives_engine_flags_to_its_worker_and_says_when_it_starts_none(site, tiny):
    command = ("producer", "run", site.write([{"prompt": "a", "ignore_eos": True}]), "-m", tiny, "-o", "out.jsonl")
    first = site.run(*command, "--max-model-len", "9", "--no-speculate", "--strict")
    assert site.read("out.jsonl")[0]["usage"]["total_tokens"] == 9
    assert "Enqueued 1 job as" in first.stderr
    assert "no effect" not in first.stderr
    assert "--max-sequences had no effect" in site.run(*command, "--max-sequences", "3").stderr


def test_up_gives_engine_flags_to_its_workers_and_says_when_they_run_already(site, tiny):
    assert "no effect" not in site.run("fleet", "up", "-m", tiny, "--max-sequences", "7").stderr
    assert "--max-sequences had no effect" in site.run("fleet", "up", "-m", tiny, "--max-sequences", "9").stderr
    assert '"max_sequences":7' in site.run("fleet", "status", "--json").stdout.replace(" ", "")


@pytest.mark.parametrize("command", [("fleet", "up"), ("producer", "run", "in.jsonl", "-o", "out.jsonl")])
def test_an_engine_flag_without_a_model_is_refused(site, command):
    site.write(ROWS)
    assert "--kv-cache is a setting for workers" in site.run(*command, "--kv-cache", "1GiB", expect=2).stderr


def test_a_client_takes_its_settings_and_engine_flags_as_arguments(site, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "another home"))
    settings = Settings(home=site.settings.home, cache=site.settings.cache)
    with Client.local(tiny, settings, engine_flags={"device": "cpu", "threads": 1, "max_model_len": 9}) as client:
        (result,) = client.enqueue([{"prompt": "a", "ignore_eos": True}]).results()
    assert result.usage.total_tokens == 9
    assert not (tmp_path / "another home").exists()


def test_an_unknown_engine_flag_is_named_with_a_code():
    with pytest.raises(InputError, match="no engine flag 'dtpye'") as raised:
        Client(engine_flags={"dtpye": "bfloat16"})
    assert raised.value.code == "invalid_setting"


@pytest.mark.parametrize("program", ["producer", "worker", "fleet"])
def test_help_shows_an_example_for_every_command_and_no_type_for_a_switch(program, capsys):
    app = import_module(f"{program}.cli").app
    names = [name for name, command in typer.main.get_command(app).commands.items() if not command.hidden]
    assert names
    for name in names:
        with pytest.raises(SystemExit):
            as_command(app)([name, "--help"], prog_name=program)
        shown = capsys.readouterr().out
        assert f"{program} {name}" in shown.partition("Example")[2]
        assert "<bool>" not in shown


def invoke(program, *arguments):
    with pytest.raises(SystemExit) as exited:
        as_command(import_module(f"{program}.cli").app)(list(arguments), prog_name=program)
    return exited.value.code


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("producer run a --template x --template=y", "--template"),
        ("producer enqueue a -m x --model y", "--model/-m"),
        ("producer export a -oa.jsonl -o b.jsonl", "--output/-o"),
        ("worker start --graphs --no-graphs", "--graphs/--no-graphs"),
        ("fleet logs -n 1 -n 2", "--lines/-n"),
        ("producer run a -m x -m x --chat --chat --stop a --stop b --system --system", None),
    ],
)
def test_a_flag_that_is_given_two_values_gets_a_warning(command, flag, capsys):
    assert invoke(*command.split(), "--help") == 0
    warnings = capsys.readouterr().err.splitlines()
    assert [warning.split()[1] for warning in warnings] == ([flag] if flag else [])


def test_a_dry_run_obeys_its_flags_and_names_the_one_that_loses(tmp_path, capsys):
    chat = [{"role": "user", "content": "A fruit?"}, {"role": "assistant", "content": "A pear."}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": chat}))
    flags = f"--dry-run --drop-last-answer --limit {10**30} --top-k 1 --set top_k=2 --set n=2 --set n=2"
    assert invoke("producer", "enqueue", str(tmp_path / "in.jsonl"), *flags.split()) == 0
    shown = capsys.readouterr()
    assert "A fruit?" in shown.out and "A pear." not in shown.out
    assert shown.err.count("Warning") == 1 and "Only --set top_k=2 is used" in shown.err


def test_an_ascii_locale_takes_and_shows_any_text(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"q": "🦊"}))
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TOKENMILL_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "producer", "enqueue", tmp_path / "in.jsonl", "--dry-run"]
    done = subprocess.run([*command, "--template", "é {{ q }}".encode()], env=os.environ | locale, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.dumps("é 🦊").strip('"').encode() in done.stdout


def test_a_signal_that_arrives_inside_a_finalizer_still_interrupts():
    program = """
import signal, time
from fleet.command_line.interrupts import interrupt_on_signals
class Connection:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
interrupt_on_signals()
try:
    Connection()
    time.sleep(20)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "interrupted\n"
