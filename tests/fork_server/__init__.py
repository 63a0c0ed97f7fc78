"""Runs `producer` and `fleet` as forks of a process that has imported them, which saves most of a short command's time.

A test starts `client.py` in the command's place. That passes its arguments, folder, environment and streams to
`server.py`, and exits with the command's status. Signals do not reach the command, so `Site.start` never uses this.
"""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

PROGRAMS = ("producer", "fleet")
_FOLDER = Path(__file__).parent
_READ_AT_START_UP = ("PYTHON", "LANG", "LC_")


def client_command():
    """The start of a command line, which goes on with a program's path and its arguments."""
    return [sys.executable, "-I", "-S", _FOLDER / "client.py", _start_server()]


def can_serve(environment):
    """Whether a fork behaves like a new process with this environment. Python reads some variables only once."""
    return _start_up_variables(environment) == _SERVERS_VARIABLES


def _start_up_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START_UP)}


_SERVERS_ENVIRONMENT = dict(os.environ)
_SERVERS_VARIABLES = _start_up_variables(_SERVERS_ENVIRONMENT)


@cache
def _start_server():
    """Return the path of the server's socket. The server ends with this process, which holds its stdin."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    address = f"{folder}/socket"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-P", _FOLDER / "server.py", str(listener.fileno())]
        # Python notes at start-up what kind of file stdout is, and that of a command is a pipe too.
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = subprocess.Popen(
            command, cwd=folder, env=_SERVERS_ENVIRONMENT, pass_fds=[listener.fileno()], **streams
        )
    atexit.register(server.communicate)
    return address
