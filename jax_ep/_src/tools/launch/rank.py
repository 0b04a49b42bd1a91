"""What the launcher runs in each process: joins the job, and then runs the user's program.

The launcher and the rank share a socket. The rank sends a line `failed STATUS REASON` if its
program fails, and stays alive: were process 0 to exit, JAX would abort the others in mid-kernel.
The launcher sends `stop` before it kills; the rank answers `stopped` once no kernel of ours waits.
The rank sends `finished` when no other rank can be waiting for it any more, and it may exit.
"""

import atexit
import contextlib
import json
import os
import pathlib
import runpy
import socket
import sys
import threading
import traceback
import types
from typing import Any

import jax

from jax_ep._src.common import compat
from jax_ep._src.faults import endpoints, shutdown


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _listen(link: socket.socket) -> None:
    """Stops when the launcher says so, and exits if the launcher is gone."""
    try:
        while True:
            command = link.recv(64)
            with contextlib.suppress(RuntimeError):  # A failed device has no calls to stop.
                endpoints.stop()
            _flush()
            if not command:
                break
            link.sendall(b"stopped\n")
    finally:
        os._exit(1)


def _leave_quietly(link: socket.socket) -> None:
    """Runs just before JAX's own exit handler.

    JAX's handler gives the other ranks only five minutes to finish, and then logs a long
    warning for each connection that it closes. The launcher still reports a rank that fails in it.
    """
    if (client := compat.coordinator()) is not None:
        client.wait_at_barrier("jax_ep/exit", 2**31 - 1)
        _flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    link.sendall(b"finished\n")


def _join(job: dict[str, Any], link: socket.socket) -> None:
    is_alone = not job["spans_machines"]
    if job["gpu"] is None and is_alone:
        compat.bind_cpu_collectives_to_loopback()
    jax.distributed.initialize(
        job["coordinator"],
        job["ranks"],
        job["rank"],
        local_device_ids=None if job["gpu"] is None else [job["gpu"]],
        cluster_detection_method="deactivate",
        coordinator_bind_address=job["coordinator"] if is_alone else None,
    )
    shutdown.is_supervised = is_alone
    atexit.register(_leave_quietly, link)
    leave_job = jax.distributed.shutdown

    def leave_job_and_report() -> None:
        leave_job()
        link.sendall(b"finished\n")

    jax.distributed.shutdown = leave_job_and_report


def run_program(job: dict[str, Any]) -> None:
    """Runs the user's program in a process that has joined the job."""
    # A script written for a cluster makes this call itself, and JAX refuses a second.
    jax.distributed.initialize = lambda *args, **kwargs: None
    sys.argv = [job["script"], *job["arguments"]]
    if job["is_module"]:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(job["script"], run_name="__main__", alter_sys=True)
        return
    sys.path.insert(0, os.path.dirname(os.path.abspath(job["script"])))
    # Unlike runpy's, this module stays `__main__` for the script's threads and exit handlers.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = job["script"]
    exec(compile(pathlib.Path(job["script"]).read_bytes(), job["script"], "exec"), vars(module))


def main(job: dict[str, Any]) -> None:
    link = socket.socket(fileno=job["link"])
    link.set_inheritable(False)
    listener = threading.Thread(target=_listen, args=(link,), daemon=True)
    listener.start()
    try:
        _join(job, link)
        run_program(job)
        return
    except SystemExit as exit_:
        if exit_.code in (None, 0):
            return
        status = int(exit_.code) if isinstance(exit_.code, int) else 1
        reason = f"exit status {status}" if isinstance(exit_.code, int) else str(exit_.code)
    except BaseException as error:
        traceback.print_exc()
        status, reason = 1, f"{type(error).__name__}: {error}"
    _flush()
    link.sendall(f"failed {status} {' '.join(reason.split())[:500]}\n".encode(errors="replace"))
    listener.join()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
