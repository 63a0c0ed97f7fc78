import site as python_site
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest
import typer.main
import yaml

from fleet.cli import app as fleet_app
from tests.harness import ROOT, Site
from worker.cli import app as worker_app


def test_the_wheel_works_in_a_folder_with_clashing_names(tmp_path, tiny):
    venv, folder = tmp_path / "venv", tmp_path / "project"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed. Their folder's own .pth files, and so the checkout, are not.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "borrowed.pth").write_text("\n".join(python_site.getsitepackages()))

    (folder / "migrations").mkdir(parents=True)
    for name in ("engine", "worker", "fleet", "producer", "flowerconfig", "migrations/__init__", "migrations/env"):
        (folder / f"{name}.py").write_text("raise SystemExit('imported from the working folder')")
    with closing(Site(folder, programs=venv / "bin")) as site:
        site.run("fleet", "up")
        site.run("producer", "run", site.write([{"prompt": "a", "max_tokens": 3}]), "-m", tiny, "-o", "out.jsonl")
        assert site.read("out.jsonl")[0]["status"] == "succeeded"


@pytest.mark.parametrize("service", ["migrate", "flower", "worker", "worker-cpu"])
def test_each_compose_service_runs_a_command_that_exists(service):
    program, name, *flags = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][service]["command"]
    command = typer.main.get_command({"fleet": fleet_app, "worker": worker_app}[program]).commands[name]
    parsed = command.make_context(name, list(flags)).params
    assert all(str(parsed[flag[2:]]) == value for flag, value in zip(flags[::2], flags[1::2], strict=True))
