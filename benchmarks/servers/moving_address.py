"""A port on loopback that stands for a managed server's DNS name, which a failover points at another machine."""

import ctypes
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.servers.process import LOOPBACK

_BUFFER_BYTES = 1 << 18
_SO_ATTACH_FILTER = 26
_BPF_RETURN = 0x06
# This packet filter has one instruction, which says to keep no byte of any packet.
_DROP_EVERY_PACKET = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))


@dataclass(eq=False)
class _Link:
    """One client's connection, and the connection to the server that it is passed on to."""

    client: socket.socket
    server: socket.socket
    is_silenced: bool = False


class MovingAddress:
    """Passes each new connection on to `target_port`. As with DNS, open connections stay where they are."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self._links: set[_Link] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._accept_forever, daemon=True).start()

    def silence_connections(self) -> None:
        """Drop every packet of the open connections from now on, as if the server's machine had lost power.

        The clients get no answer, no acknowledgement and no reset, so only their own timeouts can tell them.
        """
        with self._lock:
            for link in self._links:
                link.is_silenced = True
                _drop_packets(link.client)

    def vanish(self) -> None:
        """Like `silence_connections`, but attempts to connect get no answer either. This cannot be undone."""
        _drop_packets(self._listener)
        self.silence_connections()

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()
        with self._lock:
            for link in self._links:
                _hang_up(link.client)
                _hang_up(link.server)
                if link.is_silenced:
                    link.client.close()

    def _accept_forever(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        try:
            server = socket.create_connection((LOOPBACK, self.target_port))
        except OSError:
            client.close()
            return
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = _Link(client, server)
        with self._lock:
            self._links.add(link)
        requests = threading.Thread(target=_pass_on, args=(link, client, server), daemon=True)
        requests.start()
        _pass_on(link, server, client)
        requests.join()
        with self._lock:
            server.close()
            if not link.is_silenced:
                client.close()
                self._links.remove(link)


def _pass_on(link: _Link, source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        while (received := source.recv(_BUFFER_BYTES)) and not link.is_silenced:
            destination.sendall(received)
    if not link.is_silenced:
        _hang_up(destination)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _drop_packets(end: socket.socket) -> None:
    program = struct.pack("HP", 1, ctypes.addressof(_DROP_EVERY_PACKET))
    end.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
