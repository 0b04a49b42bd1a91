"""init, finalize and info."""

import fractions
import os
import pathlib
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.runtime import settings, topology
from tests.support.commands import run
from tests.support.job import AXIS, Job, make_mesh

SIZES = {"max_tokens": 64, "hidden": 64, "top_k": 4}


def init(**options):
    jax_ep.init(**{"mesh": make_mesh((8,), (AXIS,)), "axis_name": AXIS} | SIZES | options)


def shared_memory():
    """This process's mappings and open files."""
    maps = pathlib.Path("/proc/self/maps").read_text().count("memfd:jax-ep")
    return maps, sum(
        "jax-ep" in os.path.realpath(p) for p in pathlib.Path("/proc/self/fd").iterdir()
    )


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"mesh": None}, TypeError, "mesh is None; pass a jax.sharding.Mesh"),
        ({"axis_name": "ep"}, ValueError, "axis_name is 'ep' but the mesh has the axes"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"max_tokens": 2**22 + 1}, ValueError, "the limit is 4194304"),
        ({"max_tokens": 2**22, "top_k": 64}, ValueError, "lower max_tokens"),
        ({"hidden": 1.5}, TypeError, "hidden is 1.5"),
        ({"top_k": 257}, ValueError, "top_k is 257 but the limit is 256"),
        ({"top_k": True}, TypeError, "top_k is True"),
        ({"dtype": "text"}, TypeError, "dtype is 'text'"),
        ({"dtype": str}, TypeError, "pass the dtype of the tokens"),
        ({"backend": "nccl"}, ValueError, "backend is 'nccl'; pass one of"),
        ({"backend": "cuda"}, ValueError, "the mesh has cpu devices; pass 'host' or 'xla'"),
        ({"num_sms": 0}, ValueError, "num_sms is 0"),
        ({"ranks_per_node": 0}, ValueError, "ranks_per_node is 0"),
        ({"queue_pairs": "4"}, TypeError, "queue_pairs is '4'"),
        ({"timeout": float("nan")}, ValueError, "timeout is nan"),
        ({"queue_pairs": 2**24}, ValueError, "queue_pairs is 16777216 but the limit is 256"),
        ({"timeout": 10**400}, ValueError, r"timeout is about 1e\+400; pass a finite"),
        ({"timeout": fractions.Fraction(1, 10**400)}, ValueError, "seconds above 0"),
        ({"hidden": 10**5000}, ValueError, r"hidden is about 1e\+5000 but the limit"),
        ({"num_sms": -(10**5000)}, ValueError, r"num_sms is about -1e\+5000"),
        ({"on_timeout": 10**5000}, ValueError, r"on_timeout is about 1e\+5000"),
        ({"dtype": "f4,,"}, TypeError, "dtype is 'f4,,'"),
        ({"dtype": ("f4", -1)}, TypeError, "pass a dtype"),
        ({"compile_only": 1}, TypeError, "compile_only is 1; pass True or False"),
        ({"compile_only": True}, ValueError, "pass the backend of the real job"),
        ({"mesh": AbstractMesh((8,), (AXIS,))}, TypeError, "AbstractMesh.*compile_only=True"),
        ({"timeout": None}, TypeError, "timeout is None"),
        ({"on_timeout": "skip"}, ValueError, "on_timeout is 'skip'; pass 'fail' or 'exclude'"),
        ({"on_timeout": "exclude", "backend": "xla"}, ValueError, "needs the cuda or host"),
        ({"spare_buffers": -1}, ValueError, "spare_buffers is -1"),
    ],
)
def test_a_bad_argument_is_named_and_init_can_follow(options, kind, message):
    with pytest.raises(jax_ep.Error, match=message) as caught:
        init(**options)
    assert isinstance(caught.value, kind)
    assert not jax_ep.is_initialized()
    init()
    assert jax_ep.info().backend == "host"


def test_is_initialized_follows_init_and_finalize(backend):
    assert jax_ep.is_initialized() is False
    init(backend=str(backend))
    assert jax_ep.is_initialized() is True
    jax_ep.finalize()
    assert jax_ep.is_initialized() is False


def test_the_largest_timeout_and_the_most_queue_pairs_work():
    Job("host", 2, timeout=sys.float_info.max, ranks_per_node=1, queue_pairs=256).check_round_trip()
    assert jax_ep.info().queue_pairs == 256


def test_stats_takes_the_current_mesh_where_several_have_the_axis():
    devices = np.array(jax.devices())
    meshes = [Mesh(part, (AXIS,)) for part in (devices[:2], devices[2:4], devices[4:])]
    for mesh in meshes:
        init(mesh=mesh)
    for options in ({}, {"axis_name": AXIS}):
        with pytest.raises(jax_ep.Error, match=r"fits 3 of the groups.*jax\.set_mesh"):
            jax_ep.stats(**options)
        for mesh in meshes:
            with jax.set_mesh(mesh):
                assert jax_ep.stats(**options).devices == tuple(mesh.devices)
    with jax.sharding.use_abstract_mesh(meshes[2].abstract_mesh):
        assert jax_ep.stats().devices == tuple(devices[4:])


def test_the_most_ranks_are_taken_and_one_more_is_refused():
    program = """
import jax, jax_ep
for ranks in (1024, 1025):
    mesh = jax.sharding.Mesh(jax.devices()[:ranks], "expert")
    jax_ep.init(mesh, "expert", max_tokens=8, hidden=8, top_k=64, backend="xla")
    print(ranks, "taken")
"""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1025"}
    output = run(sys.executable, "-c", program, status=1, **variables)
    assert "1024 taken" in output and "spans 1025 ranks but the limit is 1024" in output


def test_the_buffer_of_the_most_ranks_fits_a_gpu():
    nodes = [[rank // 8 for rank in range(1024)]]
    assert native.load("host").Layout(nodes, 24, 4096, 8, 2 * 7168, False).total_bytes < 16e9


def test_a_second_init_that_fits_does_nothing():
    job = Job("host")
    before = jax_ep.info(), shared_memory()
    init(max_tokens=8, top_k=1)
    assert (jax_ep.info(), shared_memory()) == before
    job.check_round_trip()


@pytest.mark.parametrize(
    "more",
    [{"backend": "xla"}, {"ranks_per_node": 4}, {"on_timeout": "exclude"}, {"spare_buffers": 2}],
)
def test_a_second_init_that_would_connect_otherwise_says_to_finalize(more):
    job = Job("host")
    with pytest.raises(jax_ep.Error, match=rf"^{next(iter(more))} is .*call finalize\(\) first"):
        init(**more)
    job.check_round_trip()
    jax_ep.finalize()
    init(**more)


def test_a_mesh_that_a_trace_could_not_tell_from_the_first_is_refused():
    job = Job("host")
    with pytest.raises(jax_ep.Error, match="cannot tell the two apart"):
        init(mesh=Mesh(job.mesh.devices[::-1], (AXIS,)))
    job.check_round_trip()


def test_meshes_of_one_shape_on_other_devices_are_told_apart_by_device(backend):
    jobs = [Job(backend, mesh=Mesh(half, (AXIS,))) for half in np.reshape(jax.devices(), (2, 4))]
    for job in jobs * 2:
        job.check_round_trip()


def test_buffer_bytes_adds_up_a_ranks_groups():
    mesh = make_mesh((2, 2), ("a", "b"))
    init(mesh=mesh, axis_name="a")
    one = jax_ep.info().buffer_bytes
    init(mesh=mesh, axis_name="b")
    assert jax_ep.info().buffer_bytes == 2 * one > 0


def test_finalize_leaves_no_mapping_and_no_open_file():
    before = shared_memory()
    init()
    assert shared_memory() == (before[0] + 8, before[1] + 8)
    jax_ep.finalize()
    assert shared_memory() == before


def test_peers_that_cannot_map_each_other_fall_back_with_one_warning_unless_asked_by_name(
    monkeypatch,
):
    def refuse(*_):
        raise RuntimeError("no peer access")

    init()
    jax_ep.finalize()
    before = shared_memory()
    monkeypatch.setattr(native.load("host").Endpoint, "connect", refuse)
    with pytest.raises(jax_ep.Error, match=r"backend='host' cannot be used.*no peer access"):
        init(backend="host")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        init()
        init()
    [warning] = warned
    assert "no peer access" in str(warning.message)
    assert warning.filename == __file__
    assert shared_memory() == before
    Job("xla").check_round_trip()


def test_a_group_that_spans_machines_falls_back(monkeypatch):
    monkeypatch.setattr(topology, "locate", lambda _, d: topology.Place(str(d.id // 4), "", 1))
    init(mesh=make_mesh((2, 4), ("data", AXIS)))
    assert jax_ep.info().backend == "host"
    jax_ep.finalize()
    with pytest.warns(UserWarning, match="spans several machines"):
        init()
    assert jax_ep.info().backend == "xla"


def count_sms(ranks, gpus, num_sms=None, queues=None):
    options = dict.fromkeys(["ranks_per_node", "queue_pairs"]) | SIZES
    options |= {"dtype": "bfloat16", "backend": "cuda", "num_sms": num_sms, "timeout": 1}
    options |= {"on_timeout": "fail", "spare_buffers": 1, "compile_only": True}
    parsed = settings.parse(jax.sharding.AbstractMesh((ranks,), (AXIS,)), AXIS, **options)
    places = [topology.Place("", str(rank % gpus), 132) for rank in range(ranks)]
    return topology.count_channels("cuda", parsed, places, queues)


@pytest.mark.parametrize(
    ("ranks", "gpus", "num_sms", "channels"),
    [(1, 1, None, 132), (8, 1, None, 16), (8, 1, 100, 16), (8, 8, None, 64), (8, 8, 20, 20)],
)
def test_ranks_that_share_a_gpu_divide_its_sms(ranks, gpus, num_sms, channels):
    assert count_sms(ranks, gpus, num_sms) == channels


def test_ranks_that_share_a_gpu_leave_an_sm_for_each_ones_collective():
    """With 16 SMs each, 8 ranks across nodes deadlocked beside an all-to-all of XLA's."""
    assert (count_sms(8, 1, queues=2), count_sms(8, 8, queues=2)) == (15, 32)
    for ranks in range(2, 49):  # MPS takes no more.
        assert ranks * (count_sms(ranks, 1, 132, queues=2) + 1) <= 132
        assert (ranks - 1) * (count_sms(ranks, 1, 132) + 1) + 2 <= 132


@pytest.mark.parametrize("channels", [16, 64])
@pytest.mark.parametrize(("tokens", "megabytes"), [(128, 68), (4096, 256)])
def test_the_buffer_of_eight_ranks_stays_small(channels, tokens, megabytes):
    """In a small call every rank pushes its tokens, so each slot has room for those of all."""
    layout = native.load("host").Layout([[0] * 8], channels, tokens, 8, 2 * 7168, False)
    assert layout.total_bytes <= megabytes * 1e6
