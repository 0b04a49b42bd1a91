"""The program of a trial's child process. It starts NVSHMEM, and says how far that has come.

It is run by its path, and imports neither jax-ep nor JAX, which would take seconds. Its argument is
a JSON object. Each line that it prints is an object with `step` and some of the other keys:

    unable   why no trial can run here
    id       a unique id, if this is process 0, or else ""; it then reads the id to start with
    address  the IP address at which NVSHMEM's bootstrap listens for that id, if it does
    step     0 while the processes meet, 1 while their NICs connect, and 2 after that
    error    what ended the start
    started  whether kernels drive the NIC, and which transports' plug-ins are loaded

NVSHMEM's own output goes to stderr. The child exits when its stdin is closed.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import pathlib
import re
import select
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

_POLL_SECONDS = 0.05
_Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _listening_address() -> str | None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as found:
            is_listening = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_listening and found.family in (socket.AF_INET, socket.AF_INET6):
                return str(found.getsockname()[0])
    return None


class _Child:
    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._answers, self._step = job, os.dup(1), 0
        os.dup2(2, 1)

    def _say(self, **facts: Any) -> None:
        os.write(self._answers, json.dumps(facts | {"step": self._step}).encode() + b"\n")

    def _advance(self) -> bool:
        """Returns whether NVSHMEM has come to a later step."""
        before = self._step
        self._step = max(before, min(self._host.nvshmemx_init_status(), 2))
        return self._step > before

    def run(self) -> None:
        job = self._job
        try:
            self._host = ctypes.CDLL(job["host_library"])
            spec = importlib.util.spec_from_file_location(job["module_name"], job["module_file"])
            assert spec and spec.loader
            self._module: Any = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._module)
            free = self._module.free_bytes(job["device"])
        except (OSError, ImportError, RuntimeError) as error:
            return self._say(unable=f"a second process cannot use the GPU ({error})")
        if free < (needed := job["needed_bytes"]):
            return self._say(unable=f"it needs {needed} bytes of the GPU, and {free} are free")

        try:
            own_id = self._module.heap_unique_id().hex() if job["process"] == 0 else ""
        except RuntimeError as error:
            return self._say(error=str(error))
        self._say(id=own_id, address=_listening_address())
        if unique_id := bytes.fromhex(sys.stdin.readline()):
            threading.Thread(target=self._start, args=(unique_id,), daemon=True).start()
            while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                if self._advance():
                    self._say()

    def _start(self, unique_id: bytes) -> None:
        job, module, device = self._job, self._module, self._job["device"]
        # `exit` runs its thread's destructors before NVSHMEM's exit handlers. Those would erase the
        # step, and close the sockets, so that the other processes would fail too.
        on_exit = _Destructor(lambda _: self._finish(error="it called exit"))
        libc = ctypes.CDLL(None)
        libc["__cxa_thread_atexit_impl"](on_exit, None, libc.exit)  # The last names its library.
        try:
            module.heap_start(device, unique_id, job["process"], job["processes"])
            if job["heap_bytes"] and not module.heap_allocate(device, job["heap_bytes"]):
                raise RuntimeError(f"NVSHMEM could not add {job['heap_bytes']} bytes to its heap")
            is_direct = module.is_gpu_initiated(device)
        except Exception as error:
            self._finish(error=str(error))
        # NVSHMEM unloads the plug-in of a transport that does not start.
        maps = pathlib.Path("/proc/self/maps").read_text()
        plugins = sorted(set(re.findall(r"nvshmem_transport_(\w+)\.so", maps)))
        self._finish(started={"is_direct": is_direct, "plugins": plugins})

    def _finish(self, **facts: Any) -> NoReturn:
        """Says how the start has ended, and keeps its thread until the process exits."""
        self._advance()
        self._say(**facts)
        while True:
            time.sleep(3600)


if __name__ == "__main__":
    try:
        _Child(json.loads(sys.argv[1])).run()
    except Exception:
        traceback.print_exc()
    os._exit(0)  # This skips the exit handlers, because NVSHMEM's threads are still running.
