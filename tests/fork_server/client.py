"""Has the fork server run a command in this process's place. It imports little, so that it starts at once."""

import marshal
import os
import socket
import sys

address, *arguments = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ))))  # noqa: PTH109
    server.shutdown(socket.SHUT_WR)
    (status,) = server.recv(1)
sys.exit(status)
