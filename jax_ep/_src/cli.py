"""The `jax-ep` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax

from jax_ep._src.bench import command, selftest
from jax_ep._src.bench import options as bench_options
from jax_ep._src.doctor import run as doctor
from jax_ep._src.errors import ArgumentError, Error
from jax_ep._src.launch import launcher
from jax_ep._src.soak import run as soak

# Where schedulers give the number of processes. The last is for a job that is started by hand.
_JOB_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "JAX_NUM_PROCESSES")


def _add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--ranks",
        type=bench_options.positive,
        help="how many processes (default: one for each GPU, or 8 with fewer than two GPUs)",
    )
    parser.add_argument(
        "--platform",
        choices=["auto", "gpu", "cpu"],
        default="auto",
        help="where they run (default: on the GPUs if there are any)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-ep", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    launch = commands.add_parser(
        "launch",
        allow_abbrev=False,
        help="run a script as several ranks on this machine",
        description="Runs a script as several processes under jax.distributed. Ranks that "
        "outnumber the GPUs share them, under a private MPS daemon.",
    )
    _add_job_options(launch)
    launch.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    # As one argument, since argparse would drop a `--` that follows a separate one for the script.
    launch.add_argument(
        "script", nargs=argparse.REMAINDER, help="the script, and the arguments to pass on to it"
    )

    bench = commands.add_parser(
        "bench",
        allow_abbrev=False,
        help="time dispatch and combine on this machine",
        description="Times dispatch and combine beside the copy floor and an XLA baseline, and "
        "checks the results that it times.",
    )
    _add_job_options(bench)
    bench_options.add_workload(bench)
    bench_options.add_measurements(bench)

    plot = commands.add_parser(
        "plot",
        allow_abbrev=False,
        help="draw the figures that bench has written",
        description="Draws the JSON of one or several runs of `jax-ep bench`. It needs no GPU.",
    )
    plot.add_argument("files", nargs="+", metavar="FILE", help="from `jax-ep bench --json`")
    plot.add_argument("--plots", metavar="FOLDER", default=".", help="where to (default: here)")

    check = commands.add_parser(
        "selftest",
        allow_abbrev=False,
        help="check the results and the bandwidth on this machine or cluster",
        description="Checks dispatch, combine and their gradients, and prints the bandwidth "
        "between ranks and between nodes. Started by Slurm or Open MPI, with one process for each "
        "GPU, it tests that job. Otherwise, or with -n, it starts ranks on this machine.",
    )
    _add_job_options(check)
    bench_options.add_workload(check)

    long_run = commands.add_parser(
        "soak",
        allow_abbrev=False,
        help="check every bit of many round trips, and that memory stays flat",
        description="Makes round trips of changing size, routing and data, with random delays on "
        "single ranks. It starts ranks or joins a job as selftest does.",
    )
    _add_job_options(long_run)
    add = long_run.add_argument
    add("--trips", type=int, default=100_000, help="how many (default: 100000)")
    add("--seed", type=int, default=0, help="decides sizes, routing, data and delays (default: 0)")
    add("--ranks-per-node", type=bench_options.positive, help="as for jax_ep.init")

    examine = commands.add_parser(
        "doctor",
        allow_abbrev=False,
        help="show the install, the GPUs and the network, and what init would do with them",
        description="Shows the versions, the GPUs and which map each other, NVSHMEM and the NICs, "
        "the backend that init takes and why, and a buffer's size. It fails on a broken install.",
    )
    add = examine.add_argument_group("the job whose buffer to size").add_argument
    positive = bench_options.positive
    add("-n", "--ranks", type=positive, default=8, help="each on its own device (default: 8)")
    add("--ranks-per-node", type=positive, help="(default: all in one node)")
    add("--max-tokens", type=positive, default=4096, help="as for jax_ep.init (default: 4096)")
    add("--hidden", type=positive, default=7168, help="as for jax_ep.init (default: 7168)")
    add("--top-k", type=positive, default=8, help="as for jax_ep.init (default: 8)")
    return parser


def _join_cluster(platform: str) -> bool:
    """Joins the job that a scheduler has started this process in, if there is one."""
    sizes = [os.environ.get(name, "1") for name in _JOB_SIZES]
    if all(size == "1" for size in sizes):
        return False
    if platform != "auto":
        jax.config.update("jax_platforms", "cpu" if platform == "cpu" else "cuda,cpu")
    given = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}
    numbers: dict[str, Any] = {k: int(os.environ[v]) for k, v in given.items() if v in os.environ}
    jax.distributed.initialize(**numbers)
    return True


def _launch(args: argparse.Namespace) -> int:
    words = args.script[args.script[:1] == ["--"] :]
    if not words:
        raise ArgumentError("launch needs a script, as in `jax-ep launch -n 8 train.py`")
    program = launcher.Program(words[0], args.module, words[1:])
    return launcher.launch(program, args.ranks, args.platform)


def _selftest(args: argparse.Namespace) -> int:
    options = bench_options.Options.from_arguments(args)
    if args.ranks is None and _join_cluster(args.platform):
        selftest.main(options)
        return 0
    program = launcher.Program(selftest.__name__, True, [options.to_json()])
    return launcher.launch(program, args.ranks, args.platform)


def _soak(args: argparse.Namespace) -> int:
    options = soak.Options(args.trips, args.seed, args.ranks_per_node)
    options.require_valid()
    if args.ranks is None and _join_cluster(args.platform):
        soak.main(options)
        return 0
    program = launcher.Program(soak.__name__, True, [json.dumps(options)])
    return launcher.launch(program, args.ranks, args.platform)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "plot":
            command.plot(args.files, args.plots)
            return 0
        if args.command == "doctor":
            return doctor.main(doctor.Job(*(getattr(args, name) for name in doctor.Job._fields)))
        commands = {"launch": _launch, "bench": command.bench, "selftest": _selftest, "soak": _soak}
        return commands[args.command](args)
    except Error as error:
        print(f"jax-ep: {error}", file=sys.stderr)
        return 2
