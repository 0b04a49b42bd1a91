"""The host's side of the network between nodes.

The rest of jax-ep uses only the names here, and NVSHMEM is the one transport behind them.
"""

from jax_ep._src.transport.base import Transport
from jax_ep._src.transport.nvshmem.diagnosis import PACKAGES, diagnose
from jax_ep._src.transport.nvshmem.environment import (
    NO_PEER_ACCESS,
    ON_A_SHARED_GPU,
    ON_ONE_MACHINE,
    VERBOSE,
    in_force,
    queue_pairs_in_force,
)
from jax_ep._src.transport.nvshmem.library import MODULE, load
from jax_ep._src.transport.nvshmem.session import start

__all__ = [
    "MODULE",
    "NO_PEER_ACCESS",
    "ON_A_SHARED_GPU",
    "ON_ONE_MACHINE",
    "PACKAGES",
    "VERBOSE",
    "Transport",
    "diagnose",
    "in_force",
    "load",
    "queue_pairs_in_force",
    "start",
]
