"""Starting NVSHMEM and sizing its heap, against a model of it. test_gpu.py has the real one."""

import os
import random
import threading

import jax
import pytest

import jax_ep
from jax_ep._src import transport
from jax_ep._src.transport.nvshmem import library, memory, session, trial
from tests.support.commands import JAX_EP, run

MIB = 1 << 20
STEP = 512 * MIB


@pytest.fixture(autouse=True)
def with_no_trial(monkeypatch, nvshmem):
    """starts.py has the trials."""
    monkeypatch.setattr(trial, "is_needed", lambda *_: False)


def start(heap_bytes=0, queue_pairs=None, spans_machines=True):
    return session.start(queue_pairs, heap_bytes, spans_machines, 10)


def add_nics(root, *names, driver="mlx5_core", ports=("1",)):
    (root / "drivers" / driver).mkdir(parents=True, exist_ok=True)
    for name in names:
        (nic := root / "sys/class/infiniband" / name / "device").mkdir(parents=True)
        (nic / "driver").symlink_to(root / "drivers" / driver)
        for port in ports:
            (nic.parent / "ports" / port).mkdir(parents=True)


@pytest.mark.slow
def test_failures_on_one_of_three_machines_reach_all():
    command = ["launch", "-n", 3, "--platform", "cpu", "-m", "pytest", "tests/transport/starts.py"]
    output = run(*JAX_EP, *command, "-xq", "--tb=short", "-pno:cacheprovider")
    assert output.count(" passed") == 3 and "skipped" not in output


def test_the_users_variables_are_never_overwritten():
    theirs = {"NVSHMEM_IBGDA_NUM_RC_PER_PE": "3", "NVSHMEM_IB_ENABLE_IBGDA": "0"}
    os.environ.update(theirs)
    start(queue_pairs=4)
    assert theirs.items() <= os.environ.items()
    assert os.environ["NVSHMEM_IBGDA_RC_MAP_BY"] == "cta"


@pytest.mark.parametrize(
    ("theirs", "value"), [({}, "1"), ({"NVSHMEM_REMOTE_TRANSPORT": "ibrc"}, None)]
)
def test_a_job_on_one_machine_has_no_proxy_thread_unless_it_takes_a_nic(theirs, value):
    os.environ.update(transport.ON_ONE_MACHINE | theirs)
    start(spans_machines=False)
    assert os.environ.get("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY") == value


def test_queue_pairs_reach_nvshmem_where_the_user_has_set_none():
    start(queue_pairs=4)
    assert os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"] == "4"


def test_it_starts_once(nvshmem):
    started = start(queue_pairs=3)
    assert start(queue_pairs=4) is started
    assert (started.module, started.queue_pairs, started.mapped) == (nvshmem, 3, [{0}])
    assert (nvshmem.starts, started.name, len(nvshmem.blocks)) == (1, "p2p", 1)


def test_a_collective_call_that_hangs_ends_in_an_error_and_so_do_later_inits(nvshmem, monkeypatch):
    started, release = start(), threading.Event()
    monkeypatch.setattr(session, "LEAST_PATIENCE", 0)
    nvshmem.heap_free = lambda *_: release.wait()
    for call in (lambda: started.free(8, 0.1), start):
        with pytest.raises(jax_ep.Error, match=r"freeing a buffer: it took more than 0\.1 s"):
            call()
    release.set()


class TestHeap:
    def test_a_second_larger_request_needs_room_for_all_of_itself(self, nvshmem):
        started = start()
        started.free(started.allocate(1500 * MIB, 1), 1)
        nvshmem.free = 3 * STEP
        with pytest.raises(jax_ep.Error, match=f"needs {4 * STEP} bytes.*MEM_FRACTION"):
            started.allocate(2000 * MIB, 1)
        nvshmem.free = 0
        assert started.allocate(1500 * MIB, 1)

    @pytest.mark.parametrize("seed", range(20))
    def test_no_order_of_requests_makes_nvshmem_end_the_process(self, nvshmem, seed):
        nvshmem.free = 8 * STEP
        rng, started, held, granted = random.Random(seed), start(), [], 0
        for _ in range(40):
            if held and rng.random() < 0.45:
                started.free(held.pop(rng.randrange(len(held))), 1)
                continue
            try:
                held.append(started.allocate(rng.randrange(1, 1500) * MIB, 1))
                granted += 1
            except jax_ep.Error as error:
                assert "MEM_FRACTION" in str(error)
        assert granted > 3

    @pytest.mark.parametrize("variables", [{}, {"NVSHMEM_DISABLE_CUDA_VMM": "1"}])
    def test_without_vmm_it_is_sized_for_the_first_init(self, nvshmem, variables):
        os.environ.update(variables)
        nvshmem.has_vmm = bool(variables)
        started = start(heap_bytes=1800 * MIB)
        nvshmem.free = 0
        first = started.allocate(1800 * MIB, 1)
        with pytest.raises(
            jax_ep.Error, match=f"NVSHMEM_SYMMETRIC_SIZE={2700 * MIB + 2048} or more"
        ):
            started.allocate(900 * MIB, 1)
        started.free(first, 1)
        assert start().allocate(900 * MIB, 1)

    def test_a_fixed_heap_that_does_not_fit_is_refused_before_the_start(self, nvshmem):
        # That is less than is free, but not with NVSHMEM's own data.
        nvshmem.has_vmm, os.environ["NVSHMEM_SYMMETRIC_SIZE"] = False, "7.95g"
        with pytest.raises(jax_ep.Error, match=r"needs \d+ bytes more"):
            start()
        os.environ["NVSHMEM_SYMMETRIC_SIZE"] = "lots"
        with pytest.raises(jax_ep.Error, match="NVSHMEM_SYMMETRIC_SIZE is 'lots'"):
            start()
        assert nvshmem.starts == 0


def own_blocks_of_3_9_1(processes):
    """From its headers and its defaults: the proxy's two buffers, and the teams."""
    longs = 20 * 27648 + (512 << 10) // 8 + 2 * 2 * processes * 2048 // 8 + processes
    return [4 * MIB, 64 * MIB, int(os.environ.get("NVSHMEM_MAX_TEAMS", 256)) * 8 * longs]


class TestNvshmemsOwnMemory:
    def test_a_small_buffer_takes_one_step_of_the_heap(self, nvshmem, monkeypatch):
        heap_start = nvshmem.heap_start

        def start_with_teams(*arguments):
            nvshmem.own_blocks = own_blocks_of_3_9_1(processes=2048)
            heap_start(*arguments)

        monkeypatch.setattr(nvshmem, "heap_start", start_with_teams)
        start().allocate(4_000_000, 10)
        assert nvshmem.heap_bytes == STEP

    @pytest.mark.parametrize("processes", [4, 256, 2048])
    @pytest.mark.parametrize("teams", [None, "16", "32"])
    def test_the_guard_expects_what_the_teams_take(self, nvshmem, processes, teams):
        os.environ.update({"NVSHMEM_MAX_TEAMS": teams} if teams else {})
        nvshmem.own_blocks = own_blocks_of_3_9_1(processes)
        nvshmem.heap_start(0, os.urandom(8), 0, 1)
        expected = memory.Heap(can_grow=True).bytes_to_start(processes)
        assert 80 * MIB <= expected - nvshmem.heap_bytes <= 160 * MIB

    def test_the_guard_counts_ibgdas_queues_in_a_large_job(self, nvshmem, monkeypatch):
        """Each of 2 x 2,048 queue pairs has at least 384 KiB."""
        nvshmem.free = 2 << 30
        monkeypatch.setattr(jax, "process_count", lambda: 2048)
        monkeypatch.setattr(session.rendezvous, "on_every_process", lambda step, _: [step()])
        with pytest.raises(jax_ep.Error, match=r"needs \d+ bytes more"):
            session._prepare(None, 0, True, 10)
        os.environ["NVSHMEM_IB_ENABLE_IBGDA"] = "0"
        session._prepare(None, 0, True, 10)


@pytest.mark.filterwarnings("error")
class TestTransport:
    @pytest.fixture(autouse=True)
    def has_remote_peers(self, nvshmem):
        nvshmem.is_mapped = False

    def test_ibgda_gives_no_warning(self):
        assert start().name == "ibgda"

    def test_a_proxy_that_took_over_is_named_with_the_cure(self):
        os.environ["FAKE_FLAW"] = "no-ibgda"
        with pytest.warns(UserWarning, match=r"proxy \(ibrc\).*IBGDA cannot be used.*peermem"):
            assert start().name == "ibrc"

    def test_a_proxy_that_was_asked_for_warns_only_if_it_has_no_core(self, monkeypatch):
        os.environ.update(NVSHMEM_IB_ENABLE_IBGDA="0", NVSHMEM_REMOTE_TRANSPORT="ibdevx")
        assert start().name == "ibdevx"
        monkeypatch.setattr(session, "_session", None)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3})
        with pytest.warns(UserWarning, match="one CPU core.*--cpus-per-task"):
            start()

    @pytest.mark.parametrize(
        ("reads_files", "in_force"), [(True, ("ibdevx", 8)), (False, ("ibgda", 3))]
    )
    def test_config_files_count_if_this_version_reads_them(
        self, tmp_path, monkeypatch, reads_files, in_force
    ):
        (tmp_path / "etc").mkdir()
        (tmp_path / "etc/nvshmem.conf").write_text(
            "# NVSHMEM_MAX_TEAMS=lots\n NVSHMEM_REMOTE_TRANSPORT = ibdevx  # not ibrc\n"
            "NVSHMEM_IB_ENABLE_IBGDA=0\nNVSHMEM_IBGDA_NUM_RC_PER_PE=5\n"
        )
        (tmp_path / ".nvshmem.conf").write_text("NVSHMEM_IBGDA_NUM_RC_PER_PE=8")
        os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"] = "3"
        if not reads_files:
            (tmp_path / "older.so").touch()
            monkeypatch.setattr(library, "host_library", lambda: tmp_path / "older.so")
        started = start()
        assert (started.name, started.queue_pairs) == in_force

    @pytest.mark.parametrize(
        ("flaw", "found"), [("", "ibgda"), ("no-ibgda", "ibrc, through"), ("no-nic", "none")]
    )
    def test_the_doctor_shows_what_a_trial_alone_finds(self, flaw, found):
        os.environ.update(FAKE_FLAW=flaw, NCCL_IB_SL="1")
        before, facts = dict(os.environ), dict(transport.diagnose(0))
        assert facts["transport"].startswith(found) and facts["meets its peers at"] == "127.0.0.1"
        assert facts["NVSHMEM_IB_SL"].startswith("1 (from") and os.environ == before


class TestNcclsSettings:
    def test_they_fill_in_for_nvshmems(self, tmp_path):
        (tmp_path / "etc").mkdir()
        (tmp_path / "etc/nccl.conf").write_text("NCCL_IB_TC=106\nNCCL_SOCKET_IFNAME=ib0\n")
        os.environ.update(NCCL_SOCKET_IFNAME="=eth0", NCCL_IB_GID_INDEX="3", NCCL_IB_PKEY="-1")
        os.environ.update(NCCL_IB_SL="1", NVSHMEM_IB_SL="2")
        start()
        names = ["BOOTSTRAP_UID_SOCK_IFNAME", "IB_GID_INDEX", "IB_TRAFFIC_CLASS", "IB_SL"]
        assert [os.environ[f"NVSHMEM_{name}"] for name in names] == ["=eth0", "3", "106", "2"]
        assert "NVSHMEM_IB_PKEY_INDEX" not in os.environ

    @pytest.mark.parametrize(
        ("pattern", "listed"),
        [
            ("mlx5_1", "mlx5_1:1,mlx5_1:2,mlx5_10:1"),
            ("=mlx5_1", "mlx5_1:1,mlx5_1:2"),
            ("=mlx5_1:2,mlx5_0:1", "mlx5_0:1,mlx5_1:2"),
            ("^mlx5_1", "mlx5_0:1"),
            ("^=mlx5_1,", "mlx5_0:1,mlx5_10:1"),
        ],
    )
    def test_its_patterns_of_nics_become_exact_names(self, tmp_path, pattern, listed):
        add_nics(tmp_path, "mlx5_0", "mlx5_10")
        add_nics(tmp_path, "mlx5_1", ports=("1", "2"))
        os.environ["NCCL_IB_HCA"] = pattern
        start()
        assert os.environ["NVSHMEM_HCA_LIST"] == listed

    def test_a_pattern_that_leaves_no_nic_is_refused_unless_nvshmem_has_its_own(self, tmp_path):
        add_nics(tmp_path, "mlx5_0")
        os.environ["NCCL_IB_HCA"] = "ibp"
        with pytest.raises(jax_ep.Error, match="'ibp', which leaves none of the NICs mlx5_0"):
            start()
        os.environ["NVSHMEM_HCA_PE_MAPPING"] = "mlx5_0:1:8"
        start()
        assert "NVSHMEM_HCA_LIST" not in os.environ


@pytest.mark.parametrize(
    ("version", "names", "prefix"),
    [
        ("3_4_5", ["ibp0", "ibp1", "smi_test"], "ibp"),
        ("3_4_5", ["ibp0", "mlx5_0"], ""),
        ("3_4_5", ["mlx5_0", "smi_test"], None),
        ("3_9_1", ["ibp0", "ibp1"], None),
    ],
)
def test_ibgda_takes_nics_of_any_name(nvshmem, tmp_path, version, names, prefix):
    nvshmem.__name__ = f"_jax_ep_nvshmem_{version}"
    add_nics(tmp_path, *names)
    start()
    assert os.environ.get("NVSHMEM_HCA_PREFIX") == prefix


class TestEfa:
    @pytest.fixture(autouse=True)
    def has_efa(self, tmp_path, nvshmem, monkeypatch):
        add_nics(tmp_path, "rdmap16s27", driver="efa")
        monkeypatch.setattr(library, "host_library", lambda: tmp_path / "libhost.so")
        nvshmem.is_mapped = False

    def build_plugin(self, folder, text="", installed="FABRIC_1.8"):
        """It is linked with a libfabric of version 1.8, and then finds the `installed` one."""
        libfabric = folder / f"libfabric-{os.urandom(4).hex()}.so"

        def build(source, path, *flags):
            (folder / "source.c").write_text(source)
            run("gcc", "-shared", "-fPIC", folder / "source.c", *flags, "-o", path)

        def install(version):
            (folder / "versions").write_text(f"{version} {{ fi_getinfo; }};")
            build("void fi_getinfo() {}", libfabric, f"-Wl,--version-script={folder}/versions")

        install("FABRIC_1.8")
        source = f'void fi_getinfo(); char text[] = "{text}"; void f() {{ fi_getinfo(); }}'
        build(source, folder / "nvshmem_transport_libfabric.so.7", libfabric)
        install(installed)

    @pytest.mark.filterwarnings("error")
    def test_a_version_that_can_use_dma_buf_needs_no_gdrcopy(self, tmp_path):
        self.build_plugin(tmp_path, "GDRCOPY_USE_INTERNAL_DMABUF")
        assert start().name == "libfabric"
        assert os.environ["NVSHMEM_LIBFABRIC_PROVIDER"] == "efa"

    def test_an_older_one_is_refused_without_it(self, tmp_path, nvshmem):
        self.build_plugin(tmp_path)
        with pytest.raises(
            jax_ep.Error, match=r"needs GDRCopy, and this process lacks .*/dev/gdrdrv"
        ):
            start()
        assert nvshmem.starts == 0

    def test_a_libfabric_that_is_too_old_is_refused(self, tmp_path):
        self.build_plugin(tmp_path, "GDRCOPY_USE_INTERNAL_DMABUF", installed="FABRIC_1.3")
        with pytest.raises(jax_ep.Error, match=r"FABRIC_1\.8' not found.*recent EFA installer"):
            start()

    @pytest.mark.parametrize(
        ("variables", "spans_machines"), [({}, False), ({"NVSHMEM_REMOTE_TRANSPORT": "none"}, True)]
    )
    def test_a_job_that_needs_no_nic_ignores_it(self, nvshmem, variables, spans_machines):
        os.environ.update(variables)
        nvshmem.is_mapped = True
        assert start(spans_machines=spans_machines).name == "p2p"
        assert "NVSHMEM_LIBFABRIC_PROVIDER" not in os.environ
