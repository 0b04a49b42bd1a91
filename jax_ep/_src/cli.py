"""The `jax-ep` command."""

import argparse
import sys
from collections.abc import Sequence

from jax_ep._src.bench import options as bench_options
from jax_ep._src.errors import Error
from jax_ep._src.launch import launcher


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
    launch.add_argument("script")
    launch.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    bench = commands.add_parser(
        "bench",
        allow_abbrev=False,
        help="time dispatch and combine on this machine",
        description="Times dispatch and combine beside the copy floor and an XLA baseline, and "
        "checks the results that it times.",
    )
    _add_job_options(bench)
    bench_options.add_to(bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "launch":
            program = launcher.Program(args.script, args.module, args.arguments)
        else:
            options = bench_options.Options.from_arguments(args)
            program = launcher.Program("jax_ep._src.bench.run", True, [options.to_json()])
        return launcher.launch(program, args.ranks, args.platform)
    except Error as error:
        print(f"jax-ep: {error}", file=sys.stderr)
        return 2
