import json
import subprocess
import sys

import pytest

from benchmarks.roofline import necessary
from benchmarks.synthetic import shape
from benchmarks.workloads import Case, Job, made_up_workloads
from tests.harness import ROOT


def output_of(name, *flags):
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_throughput_benchmark_runs_beside_a_peer(tiny, tmp_path):
    rows = made_up_workloads(2)["samples"]
    (tmp_path / "few.jsonl").write_text("\n".join(json.dumps(row | {"max_tokens": 4}) for row in rows))
    (tmp_path / "transformers").symlink_to(sys.prefix)
    flags = ["--model", tiny, "--rounds", "1", "--no-engine", "--peers", tmp_path, "--chart", tmp_path / "chart.svg"]
    assert "Against the fastest peer" in output_of("throughput", tmp_path / "few.jsonl", *flags)
    assert "Tokenmill" in (tmp_path / "chart.svg").read_text()


def test_the_host_benchmark_runs():
    assert output_of("host", "--sequences", "32").count("ms a step") == 4


def test_the_scale_benchmark_runs():
    assert "export: " in output_of("scale", "--rows", "3000")


@pytest.mark.triton
def test_the_gpu_benchmark_runs_as_a_smoke_test():
    output = output_of("gpu", "--smoke")
    assert output.count("100% of steps in a graph") == output.count("transformers: ") == 3
    assert "FAILED" not in output


def test_the_roofline_counts_a_shared_prefix_once():
    config = shape("llama", 10, 2, 3, 1, (1, 1, 2))
    body, head = 4 * 2 * 2 + 3 * 2 * 3, 2 * 10
    flops, moved = necessary(Case("", config, [Job((1, 2, 3), 2, n=2), Job((1, 2, 4), 1)], ""), item_bytes=1)
    # Four different prompt tokens and two of output. They attend to 1, 2, 3, 3, 4 and 4 keys.
    assert flops == 2 * body * 6 + 2 * head * 4 + 4 * 2 * 17
    # Two steps of weights; six tokens written; and in the second step, the prompt and each choice's token read.
    assert moved == 2 * (body + head) + 2 * 2 * (6 + 3 + 2)
