"""Tests whether the processes can reach each other over TCP, at addresses of their choice."""

import socket

import jax

from jax_ep._src.common.errors import StateError
from jax_ep._src.coordination import rendezvous

# This allows for three lost packets.
_CONNECT_SECONDS = 10.0


def require_ring(address: str, timeout: float) -> None:
    """Each process connects to the next one's `address`. If one cannot, all raise a `StepError`."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as listener:

        def listen() -> tuple[str, str, int]:
            listener.bind((address, 0))
            listener.listen()
            return socket.gethostname(), address, listener.getsockname()[1]

        following = (jax.process_index() + 1) % jax.process_count()
        host, theirs, port = rendezvous.on_every_process(listen, timeout)[following]

        def connect() -> None:
            try:
                socket.create_connection((theirs, port), _CONNECT_SECONDS).close()
            except OSError as error:
                raise StateError(
                    f"process {following} ({host}) cannot be reached at {theirs} ({error})"
                ) from None

        rendezvous.on_every_process(connect, timeout + _CONNECT_SECONDS)
