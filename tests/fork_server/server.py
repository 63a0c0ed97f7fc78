"""Imports the commands once, and forks a process for each client."""

import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from importlib import import_module

_PRELOADED_MODULES = ("fleet.cli", "producer.cli", "producer.client", "fleet.queue.celery_queue")
_STREAMS = 3
_SIGNALLED = 128  # A shell adds this to the number of the signal that has ended a process.


def fork_for_each_client(listener):
    """Return a client's connection, in a new process. The server itself never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in readable:
            sys.exit()
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()


def fork_and_report_status(client):
    """Return in a new process. This one waits for that, and tells the client its exit status."""
    pid = os.fork()
    if not pid:
        return
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    client.sendall(bytes([status if status >= 0 else _SIGNALLED - status]))
    os._exit(0)


def take_the_place_of(client):
    _, descriptors, _, _ = socket.recv_fds(client, 1, _STREAMS)
    for stream, descriptor in enumerate(descriptors):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with client, client.makefile("rb") as request:
        sys.argv, folder, environment = marshal.load(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


def main():
    for name in _PRELOADED_MODULES:
        import_module(name)
    gc.freeze()
    client = fork_for_each_client(socket.socket(fileno=int(sys.argv[1])))
    fork_and_report_status(client)
    take_the_place_of(client)
    runpy.run_path(sys.argv[0], run_name="__main__")


main()
