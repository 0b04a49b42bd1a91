"""The buffers come and go with `init` and `finalize`."""

import pathlib
import re
import subprocess

import pytest

import jax_ep
from tests.support.job import Job, from_all


def bytes_in_use(backend):
    """By the whole job on a GPU, and by this process's mappings on the host."""
    from_all()
    if backend == "cuda":
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        found = sum(map(int, subprocess.check_output(query).split())) << 20
    else:
        maps = pathlib.Path("/proc/self/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*memfd:jax-ep", maps, re.M)
        found = sum(int(end, 16) - int(start, 16) for start, end in spans)
    from_all()
    return found


def test_fifty_cycles_of_init_and_finalize_leak_nothing(native_backend):
    sizes = {"max_tokens": 128, "hidden": 4096 if native_backend == "cuda" else 64}
    Job(native_backend, **sizes).check_round_trip()
    before = bytes_in_use(native_backend)
    for _ in range(50):
        jax_ep.finalize()
        job = Job(native_backend, **sizes)
    assert before > 0
    assert bytes_in_use(native_backend) - before < jax_ep.info().buffer_bytes
    job.check_round_trip()


def test_a_buffer_that_does_not_fit_says_how_large_it_is_and_init_can_follow(native_backend):
    cure = "XLA_PYTHON_CLIENT_MEM_FRACTION" if native_backend == "cuda" else "max_tokens"
    with pytest.raises(jax_ep.Error, match=rf"needs \d{{12,}} bytes.*{cure}"):
        Job(native_backend, hidden=2**31 - 1, dtype="float32", max_tokens=4096, num_sms=32)
    Job(native_backend).check_round_trip()


def test_many_inits_of_changing_sizes_leak_no_file_descriptor(native_backend):
    """Each size has an endpoint of its own, which is never destroyed."""
    counts = []
    for max_tokens in range(1, 101 if native_backend == "host" else 11):
        Job(native_backend, max_tokens=max_tokens)
        from_all()
        jax_ep.finalize()
        counts.append(len(list(pathlib.Path("/proc/self/fd").iterdir())))
    assert counts[-1] - counts[1] < 4, counts
