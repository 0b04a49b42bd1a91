"""Tests the links between ranks before `init` trusts them, and warns if a machine is split up."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from jax_ep._src import transport
from jax_ep._src.common.errors import StateError, warn
from jax_ep._src.coordination import rendezvous
from jax_ep._src.faults.local_group import LocalGroup

# Every write has been issued before this deadline starts, so it only has to cover the wire.
_SECONDS = 5.0
# In the check of forwarding the ranks wait for each other, so this covers their uneven start too.
_FORWARDING_SECONDS = 30.0

_IN_A_NODE = (
    "With the IOMMU or ACS on, PCIe can report peer access and lose a kernel's stores; turn them "
    f"off, or go through the NICs with ranks_per_node=1 and {transport.NO_PEER_ACCESS}"
)
_BETWEEN_NODES = (
    f"Check the NICs of those two and the fabric between them, with {transport.VERBOSE}"
)
_OF_LINKS = {
    "no_signal": "a signal from {peer} did not reach {me} in {seconds:g} s. {cure}",
    "bad_write": "a signal from {peer} reached {me}, but the data before it did not. {cure}",
    "bad_read": "{me} cannot read what {peer} has written to its own memory. {cure}",
}
_OF_FORWARDING = _OF_LINKS | {
    "bad_read": "{me} read stale bytes from the inbox of {peer}, so a NIC's writes do not reach a "
    "GPU's neighbours in time on that machine. Please report this, and pass ranks_per_node=1, "
    "with which no rank reads another's inbox",
}


def prove(local_groups: Sequence[LocalGroup], spans_nodes: bool, timeout: float) -> None:
    """Kernels take data along every path, from as many blocks as there are queue pairs.

    Every process calls it. If any link fails, all raise the same `StepError`.
    """
    ranks = [(group, rank) for group in local_groups for rank in group.endpoints]

    def send() -> None:
        for group, rank in ranks:
            group.endpoints[rank].send_link_checks(group.queues)

    def verify(symptoms: dict[str, str], seconds: float) -> None:
        # The ranks of one process run side by side, because in forwarding they wait for each other.
        with ThreadPoolExecutor(max(len(ranks), 1)) as threads:
            for outcome in [threads.submit(_verify, *one, symptoms, seconds) for one in ranks]:
                outcome.result()

    rendezvous.on_every_process(send, timeout)
    rendezvous.on_every_process(lambda: verify(_OF_LINKS, _SECONDS), timeout + _SECONDS)
    if spans_nodes:
        seconds = _FORWARDING_SECONDS
        rendezvous.on_every_process(lambda: verify(_OF_FORWARDING, seconds), timeout + seconds)


def _verify(group: LocalGroup, rank: int, symptoms: dict[str, str], seconds: float) -> None:
    """Runs the next step of csrc/ops/link_check.h, and raises its first fault."""

    def name(rank: int) -> str:
        device = group.devices[rank]
        return f"rank {rank} (device {device.id}, of process {device.process_index})"

    for peer, fault in enumerate(group.endpoints[rank].verify_link_checks(group.queues, seconds)):
        if fault.name != "none":
            cure = _IN_A_NODE if group.nodes[rank] == group.nodes[peer] else _BETWEEN_NODES
            facts = {"me": name(rank), "peer": name(peer), "seconds": seconds, "cure": cure}
            raise StateError(symptoms[fault.name].format(**facts))


def warn_of_split_machines(
    machines: Sequence[Sequence[int]], nodes: Sequence[Sequence[int]]
) -> None:
    """Warns if a machine is several nodes. Both arguments give a number for each group and rank."""
    for machine_of, node_of in zip(machines, nodes, strict=True):
        first_on: dict[int, int] = {}
        for rank, machine in enumerate(machine_of):
            if node_of[first := first_on.setdefault(machine, rank)] != node_of[rank]:
                warn(
                    f"the ranks {first} and {rank} are on one machine but cannot map each other's "
                    "memory, so their tokens go through the NICs. That happens when each pod or "
                    "Slurm task sees one GPU. Let every process see all the machine's GPUs: use "
                    "one pod for each machine, or --gpus-per-node in place of --gpus-per-task"
                )
                return
