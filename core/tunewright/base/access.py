"""The socket of one of our servers, and whom that server answers."""

import ipaddress
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tunewright.base.errors import InputError

# Docker Desktop passes a container's requests for the last of these on to the machine's loopback.
LOCAL_NAMES = ("localhost", "host.docker.internal")


class Listener:
    """A listening socket. Other machines can reach it only with a key, or if `no_key` declines one."""

    def __init__(
        self, host: str, port: int, key: str | None, no_key: bool, origins: Sequence[str] = ()
    ) -> None:
        """`origins` are those of the web pages that may call the server."""
        self.key, self.origins, self._host = key, origins, host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            found = socket.getaddrinfo(host or "0.0.0.0", port, family)[0][4]
            self._is_private = _is_local(str(found[0]))
            if not (self._is_private or key or no_key):
                raise InputError(
                    f"With --host {host}, other machines can use this server. Set TUNEWRIGHT_API_KEY or "
                    "--api-key, or let anyone in with --no-api-key."
                )
            self.socket = socket.create_server(found, family=family)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(
                f"Cannot listen on {host}:{port}: {cause}. Pick another --port or --host."
            ) from None
        # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = self.socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"

    def foreign(self, headers: Mapping[str, str]) -> str | None:
        """Why a request that may come from a stranger's web page is refused, or None if it is not one."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        is_own = _is_local(name) or name == self._host.lower()
        # A page can point its own domain at this machine, but it cannot know the key.
        if self._is_private and not (is_own or self.key):
            return f"This server is not {name}. Call it at {self.url}. Behind a proxy, it needs a key."
        # Some WebSocket clients name the server itself as their origin.
        if origin in (None, *self.origins) or "*" in self.origins or (is_own and origin == f"http://{host}"):
            return None
        return f"Pages of {origin} may not call this server. `serve` lets one in with --allow-origin."

    def has_key(self, headers: Mapping[str, str]) -> bool:
        """Whether a request carries the server's key as its bearer token, or none is needed."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return not self.key or (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self.key.encode())
        )


def _is_local(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name in LOCAL_NAMES or name.endswith(".localhost")
