import site as python_site
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

from tests.harness import ROOT, Site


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
