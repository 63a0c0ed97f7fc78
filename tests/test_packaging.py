import ast
import site as python_site
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import closing
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import ROOT, Site

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OWN_PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def imported_packages():
    for name in OWN_PACKAGES:
        for path in (ROOT / name).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def source_files(package):
    return {path.relative_to(package) for pattern in ("*.py", "*.json") for path in package.rglob(pattern)}


def test_every_import_is_a_dependency_or_belongs_to_an_extra():
    project = PYPROJECT["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {canonicalize_name(Requirement(line).name) for line in chain(project["dependencies"], *extras)}
    distributions = packages_distributions()
    # Triton comes with torch's builds for GPUs. Python has `compression` from 3.14 on, and needs `backports` before.
    known = {*OWN_PACKAGES, *sys.stdlib_module_names, "triton", "compression", "backports"}
    for package in set(imported_packages()) - known:
        assert declared.intersection(map(canonicalize_name, distributions[package])), package


def test_the_wheel_works_in_a_folder_with_clashing_names(tmp_path, tiny):
    venv, folder = tmp_path / "venv", tmp_path / "project"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed. Their folder's own .pth files, and so the checkout, are not.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "borrowed.pth").write_text("\n".join(python_site.getsitepackages()))

    for name in OWN_PACKAGES:
        assert source_files(packages / name) == source_files(ROOT / name)
    assert Path("kernels/gpu/tiles.json") in source_files(packages / "engine")

    (folder / "migrations").mkdir(parents=True)
    for name in ("engine", "worker", "fleet", "producer", "flowerconfig", "migrations/__init__", "migrations/env"):
        (folder / f"{name}.py").write_text("raise SystemExit('imported from the working folder')")
    # numba would compile the CPU kernels again for their new path, which takes a minute.
    with closing(Site(folder, programs=venv / "bin", KERNELS="reference")) as site:
        assert site.run("producer", "--version").stdout == f"tokenmill {PYPROJECT['project']['version']}\n"
        site.run("fleet", "up")
        site.run("producer", "run", site.write([{"prompt": "a", "max_tokens": 3}]), "-m", tiny, "-o", "out.jsonl")
        assert site.read("out.jsonl")[0]["status"] == "succeeded"
