"""Joins a job whose processes a scheduler has started, one for each GPU."""

import os
from typing import Any

import jax

from jax_ep._src.common.errors import StateError

# JAX knows Slurm and Open MPI. Any other scheduler gives these arguments in variables, which JAX
# itself does not read.
_GIVEN = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}
_JOB_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", _GIVEN["num_processes"])


def join(platform: str) -> bool:
    """Returns False if this process is not one of several."""
    if all(os.environ.get(name, "1") == "1" for name in _JOB_SIZES):
        return False
    if platform != "auto":
        jax.config.update("jax_platforms", "cpu" if platform == "cpu" else "cuda,cpu")
    try:
        given: dict[str, Any] = {
            k: int(os.environ[v]) for k, v in _GIVEN.items() if v in os.environ
        }
        jax.distributed.initialize(**given)
    except ValueError as error:
        raise StateError(
            f"this process is one of several, but JAX could not join them ({error}); give each "
            "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES, JAX_PROCESS_ID and JAX_LOCAL_DEVICE_IDS, "
            "or start one on each machine with --machines"
        ) from None
    return True
