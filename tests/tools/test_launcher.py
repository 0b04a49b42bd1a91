"""jax-ep launch."""

import os
import pathlib
import signal
import subprocess

import pytest

from jax_ep._src.tools import cli
from jax_ep._src.tools.launch import gpus, launcher
from tests.support.commands import JAX_EP, ROOT, needs_gpu, run
from tests.support.faults import wait_until

ON_CPU = [*JAX_EP, "launch", "--platform", "cpu"]

# Each rank notes its process id. Then rank 1 does as it is told, while the others wait for it in a
# call whose deadline is far off.
WAITING = """
import os, pathlib, signal, sys, time
import jax, numpy as np, jax_ep
mesh = jax.sharding.Mesh(jax.devices(), ("e",))
jax_ep.init(mesh, "e", max_tokens=1, hidden=1, top_k=1, timeout=float(sys.argv[2]))
pathlib.Path(sys.argv[0]).with_name(f"{os.getpid()}.pid").touch()
if jax.process_index() == 1:
    exec(sys.argv[1])
plan = lambda: jax_ep.plan(np.zeros((1, 1), int), num_experts=3, axis_name="e").counts
jax.jit(jax.shard_map(plan, mesh=mesh, in_specs=(), out_specs=jax.P("e")))().block_until_ready()
jax_ep.check()
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return write


def is_alive(pid):
    try:
        return ") Z" not in pathlib.Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def living_ranks(folder):
    return [path.stem for path in folder.glob("*.pid") if is_alive(path.stem)]


def test_ranks_form_one_job_and_get_the_scripts_arguments(script):
    path = script(
        "import atexit, pickle, sys, jax\n"
        "class Mine: pass\n"
        "atexit.register(pickle.dumps, Mine())\n"
        "jax.distributed.initialize()\n"
        "rank = f'{jax.process_index()}/{jax.device_count()}'\n"
        "sys.stdout.write(f'{rank} {__name__} {sys.argv[1:]}\\n')"
    )
    lines = run(*ON_CPU, "-n", 2, path, "--", "-n", "a b").splitlines()
    assert sorted(lines) == [f"{rank}/2 __main__ ['--', '-n', 'a b']" for rank in range(2)]


@pytest.mark.parametrize(
    ("action", "status", "reason"),
    [
        ("raise KeyError('no such thing')", 1, "KeyError: 'no such thing'"),
        ("sys.exit(7)", 7, "exit status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "signal 9"),
        ("os._exit(0)", 1, "it exited with status 0 but did not leave the job"),
    ],
)
@pytest.mark.slow
def test_the_first_failure_is_reported_and_ends_the_job(script, tmp_path, action, status, reason):
    output = run(*ON_CPU, "-n", 3, script(WAITING), action, 3000, status=status)
    assert f"jax-ep: rank 1 failed first: {reason}" in output
    assert not living_ranks(tmp_path)


@pytest.mark.slow
def test_process_0_is_named_if_it_vanishes_and_jax_aborts_the_others(script):
    path = script("import os, time, jax\ntime.sleep(3000 * jax.process_index())\nos._exit(0)")
    assert "rank 0 failed first: it exited with status 0" in run(*ON_CPU, "-n", 2, path, status=1)


@pytest.mark.slow
def test_a_rank_that_has_left_the_job_may_exit_in_any_way(script):
    path = script(
        "import os, time, jax\n"
        "rank = jax.process_index()\n"
        "jax.distributed.shutdown()\n"
        "os._exit(0) if rank else (time.sleep(4), print('went on'))"
    )
    assert "went on" in run(*ON_CPU, "-n", 2, path)


@pytest.mark.slow
def test_a_rank_that_leaves_early_is_named_by_the_one_that_waited(script):
    output = run(*ON_CPU, "-n", 2, script(WAITING), "sys.exit()", 5, status=1)
    assert "rank 0 failed first: StateError: rank 0 waited 5 s for rank 1 in plan" in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_no_rank_outlives_the_launcher(script, tmp_path, number):
    command = [*ON_CPU, "-n", "2", script(WAITING), "time.sleep(3000)", "3000"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: len(living_ranks(tmp_path)) == 2, 120)
        finally:
            process.send_signal(number)
    assert process.returncode == (143 if number == signal.SIGTERM else -number)
    wait_until(lambda: not living_ranks(tmp_path), 120)


@pytest.mark.slow
def test_bad_arguments_are_refused_before_anything_starts():
    assert "there is no script 'absent.py'" in run(*ON_CPU, "absent.py", status=2)
    assert "needs a script" in run(*ON_CPU, status=2)
    assert "not a whole number above 0" in run(*ON_CPU, "-n", 0, "README.md", status=2)
    no_gpu = run(
        *JAX_EP, "launch", "--platform", "gpu", "README.md", status=2, CUDA_VISIBLE_DEVICES=""
    )
    assert "needs an NVIDIA GPU" in no_gpu


@pytest.mark.parametrize(("ranks", "places"), [(2, [0, 1]), (4, [0, 0, 1, 1])])
def test_ranks_get_a_gpu_each_or_share_under_a_private_mps(monkeypatch, tmp_path, ranks, places):
    """With a stand-in for the machine: two GPUs, a daemon that takes notes, and ranks that end."""
    started = []

    class Rank(launcher.RankProcess):
        def __init__(self, job, environment):
            started.append((job["gpu"], environment))
            super().__init__(job, environment | {"PYTHONPATH": str(tmp_path)})

    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(0)")
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "$*$(cat)" >> {tmp_path}/asked\n')
    control.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(gpus, "count", lambda: 2)
    monkeypatch.setattr(gpus, "jax_has_cuda", lambda: True)
    monkeypatch.setattr(launcher, "RankProcess", Rank)

    assert launcher.launch(launcher.Program("any", True, []), ranks, "auto") == 0
    assert [gpu for gpu, _ in started] == places
    if ranks == 2:
        assert not (tmp_path / "asked").exists()
    else:
        assert (tmp_path / "asked").read_text().split() == ["-d", "quit"]
        assert len({environment["NCCL_HOSTID"] for _, environment in started}) == ranks
        assert not os.path.exists(started[0][1]["CUDA_MPS_PIPE_DIRECTORY"])


class TestOnTheGpu:
    pytestmark = [*needs_gpu, pytest.mark.slow]  # noqa: RUF012

    def test_waiting_kernels_are_stopped_and_the_gpu_stays_usable(self, script, tmp_path):
        launch = [*JAX_EP, "launch", "--platform", "gpu", "-n", 3, script(WAITING)]
        output = run(*launch, "time.sleep(3); sys.exit(7)", 8, status=7)
        assert "rank 1 failed first: exit status 7" in output
        assert "waited 8 s" not in output
        assert not living_ranks(tmp_path)
        run(*launch, "pass", 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--machines 2 --machine 0", "pass all of"),
        ("--machines 2 --machine 2 --coordinator 127.0.0.1:1", "--machine is 2; pass 0 to 1"),
        ("--machines 2 --machine 0 --coordinator 127.0.0.1", "pass HOST:PORT"),
    ],
)
def test_wrong_flags_for_several_machines_are_refused(script, capsys, flags, message):
    assert cli.main(["launch", *flags.split(), str(script(""))]) == 2
    assert message in capsys.readouterr().err


def test_only_a_job_on_one_machine_is_kept_off_the_network(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    job = {"rank": 0, "gpu": 0, "coordinator": "127.0.0.1:1"}
    alone, among = (launcher._environment(job | {"spans_machines": s}, None) for s in (False, True))
    assert alone["NCCL_SOCKET_IFNAME"] == "lo" and alone["NVSHMEM_REMOTE_TRANSPORT"] == "none"
    assert list(among) == ["JAX_PLATFORMS"]


def test_a_job_that_jax_cannot_join_is_refused_with_the_cure(script):
    output = run(*ON_CPU, script(""), status=2, JAX_NUM_PROCESSES="2")
    assert "JAX could not join them" in output and "--machines" in output
