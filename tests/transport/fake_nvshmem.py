"""Stands for the native module, with an NVSHMEM that behaves as its source says.

A trial's child loads this file by its path, so it imports only the standard library. FAKE_FLAW
gives this process a flaw. FAKE_FOLDER has the host library, and the files by which processes meet.
"""

import ctypes
import mmap
import os
import pathlib
import socket
import sys
import time
import uuid

MIB = 1 << 20
STEP = 512 * MIB
BASE = 1 << 40
FOLDER = pathlib.Path(os.environ["FAKE_FOLDER"])
IS_CHILD = "pytest" not in sys.modules

free, has_vmm, is_mapped, own_blocks = 16 * STEP, True, True, [100 * MIB]
heap_bytes, blocks, starts, plugins, listeners = 0, {}, 0, {}, []
host = ctypes.CDLL(str(FOLDER / "libhost.so"))
grows, status = True, ctypes.c_int.in_dll(host, "status")


def has(flaw):
    """A flaw that begins with "late-" spares the trials."""
    flaws = os.environ.get("FAKE_FLAW", "").split()
    return flaw in flaws or (f"late-{flaw}" in flaws and not IS_CHILD)


def setting(name, default):
    conf = os.environ.get("NVSHMEM_CONF_FILE", os.devnull)
    lines = pathlib.Path(conf).read_text().split()
    return dict(line.split("=") for line in lines).get(name, os.environ.get(name, default))


def fail(text, exits=False):
    print(f"./src/host/init/init.cu:100: non-zero status: 7 {text} ", file=sys.stderr, flush=True)
    if exits:
        assert IS_CHILD, "NVSHMEM has ended the process"
        ctypes.CDLL(None).exit(-1)
    raise RuntimeError("NVSHMEM did not start")


def take(size):
    global free, heap_bytes
    size = -(-size // STEP) * STEP
    assert size <= free, "NVSHMEM has ended the process"
    free, heap_bytes = free - size, heap_bytes + size


def load_plugin(name):
    with (FOLDER / f"nvshmem_transport_{name}.so.7").open("rb") as file:
        plugins[name] = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ)


def meet(unique_id, process, processes, name):
    """As in NVSHMEM, a process that is missing or has other transports keeps the rest waiting."""
    folder = FOLDER / f"{unique_id.hex()}-{name}-{'-'.join(plugins)}"
    folder.mkdir(exist_ok=True)
    (folder / str(process)).touch()
    while len(os.listdir(folder)) < processes:
        time.sleep(0.02)


def heap_start(_, unique_id, process, processes):
    global starts, grows
    starts, status.value = starts + 1, 1
    host.forget_at_exit()
    if not has("no-nic"):
        if (proxy := setting("NVSHMEM_REMOTE_TRANSPORT", "ibrc")) != "none":
            load_plugin(proxy)
        if setting("NVSHMEM_IB_ENABLE_IBGDA", "0") == "1":
            if has("no-ibgda"):
                print("transport.cpp:9: init failed for transport: IBGDA", file=sys.stderr)
            else:
                load_plugin("ibgda")
    is_direct_to_peers = "ibgda" in plugins and processes > 1
    if has("ibgda-exits") and "ibgda" in plugins:
        fail("Unable to create ah", exits=True)
    if has("ibgda-cannot-connect") and is_direct_to_peers:
        fail("connect EPS failed")
    if has("loses-its-peer") and is_direct_to_peers:
        fail("allgather of pids failed")
    if has("ibgda-goes-on-unconnected") and is_direct_to_peers:
        print("transport.cpp:9: non-zero status: 1 connect EPS failed", file=sys.stderr)
        time.sleep(3600)
    if has("slow") and processes > 1:
        time.sleep(1)
    meet(unique_id, process, processes, "connected")
    status.value = 2
    if has("cannot-register"):
        fail("mem registration failed", exits=True)
    if (has("ibgda-loses-messages") and is_direct_to_peers) or (has("no-route") and processes > 1):
        time.sleep(3600)
    meet(unique_id, process, processes, "started")
    grows = has_vmm and os.environ.get("NVSHMEM_DISABLE_CUDA_VMM") != "1"
    if not grows:
        take(sum(own_blocks) + int(os.environ["NVSHMEM_SYMMETRIC_SIZE"]))
    for size in own_blocks:
        heap_allocate(None, size)


def first_fit(size):
    end = BASE
    for start in [*sorted(blocks), BASE + heap_bytes]:
        if end + size <= start:
            return end
        end = start + blocks.get(start, 0)
    return 0


def heap_allocate(_, size):
    if has("cannot-register-much") and size > STEP:
        print("mem_heap.cpp:9: non-zero status: 7 register heap memory failed", file=sys.stderr)
        return 0
    if grows and not first_fit(size):
        take(size + 256)
    if address := first_fit(size):
        blocks[address] = size
    return address


def heap_free(_, address):
    del blocks[address]


def heap_unique_id():
    if has("no-interface"):
        fail("No socket interface found")
    listeners.append(socket.create_server(("127.0.0.1", 0)))
    return uuid.uuid4().bytes


def free_bytes(_):
    if has("exclusive") and IS_CHILD:
        raise RuntimeError("all CUDA-capable devices are busy")
    return free


def describe(_):
    pass


def heap_can_grow(_):
    return has_vmm


def heap_peer(address, _):
    return address * is_mapped


def is_gpu_initiated(_):
    return "ibgda" in plugins
