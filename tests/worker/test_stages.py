"""A worker in two stages, started apart as torchrun would on two hosts."""

import socket

import psutil

from benchmarks import faults
from benchmarks.sandbox import until
from producer import Client


def test_two_hosts_are_one_worker_and_lose_nothing_when_a_stage_dies(idle, tiny, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] - 1
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    own, hosts = idle.env, []
    for rank in "01":
        monkeypatch.setattr(idle, "env", own | launcher | {"RANK": rank})
        hosts.append(psutil.Process(idle.start_logged("worker", "start", "-m", tiny, "--stages", "2").pid))
    monkeypatch.setattr(idle, "env", own)
    run = idle.enqueue([{"prompt": "long", "max_tokens": 1500, "ignore_eos": True}] * 4, "-m", tiny)
    until(lambda: idle.sql("SELECT 1 FROM chunks WHERE open_tokens > 0"), 300)
    described = until(lambda: idle.sql("SELECT pid, device FROM workers WHERE device IS NOT NULL"))
    assert described == [(hosts[0].pid, "cpu,cpu")]
    hosts[1].children()[0].kill()
    idle.run("producer", "wait", run)
    assert faults.violations(idle, run) == []

    for name, value in own.items():
        monkeypatch.setenv(name, value)
    with Client() as client, client.session(model=tiny) as session:
        session.generate("Once upon a time", max_new_tokens=8, ignore_eos=True)
        assert session.generate(None, max_new_tokens=8).usage.cached_tokens >= 20
