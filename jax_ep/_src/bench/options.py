"""The benchmark's flags, which the launcher hands on to each rank."""

import argparse
import dataclasses
import json

from jax_ep._src.errors import ArgumentError
from jax_ep._src.settings import BACKENDS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive, help="tokens a rank (default: 4096, or 16 on the CPU)")
    add("--hidden", type=positive, default=7168, help="width of a token (default: %(default)s)")
    add("--experts", type=positive, default=256, help="experts in all (default: %(default)s)")
    add("--top-k", type=positive, default=8, help="choices a token (default: %(default)s)")
    add("--backend", choices=BACKENDS, default="auto", help="as for jax_ep.init")
    add("--ranks-per-node", type=positive, help="as for jax_ep.init: emulates several nodes")
    add("--queue-pairs", type=positive, help="as for jax_ep.init")
    add("--num-sms", type=positive, help="as for jax_ep.init")


@dataclasses.dataclass(frozen=True)
class Options:
    tokens: int | None
    hidden: int
    experts: int
    top_k: int
    backend: str
    ranks_per_node: int | None
    queue_pairs: int | None
    num_sms: int | None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Options":
        if args.top_k > args.experts:
            raise ArgumentError(
                f"--top-k is {args.top_k} but there are only {args.experts} experts"
            )
        return cls(**{field.name: getattr(args, field.name) for field in dataclasses.fields(cls)})

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))
