"""With `Fp8(gradients=True)` on `cuda`, the backward exchanges keep their overlap regions."""

import jax_ep
from tests.backends.test_overlap import gradient, lower, matmul, named, plan_of  # noqa: F401

FP8 = jax_ep.Fp8(gradients=True)


def test_cotangents_travel_beside_the_mirrored_work(lower):  # noqa: F811
    def layer(ep, x, w):
        plan = plan_of(x)
        sent = named("send", ep.dispatch_start, x, plan, wire=FP8)
        first = matmul("first", x, w)
        rows = matmul("expert", ep.dispatch_finish(sent), w)
        summed = named("sum", ep.combine_start, rows, plan, x[:, :2], wire=FP8)
        second = matmul("second", first, w)
        return matmul("out", ep.combine_finish(summed) + second, w)

    program = lower(gradient(layer))
    forward = {"send": "first", "sum": "second"}
    wanted = {start + end: {work + end} for start, work in forward.items() for end in ("", "'")}
    assert program.regions == wanted
    # The cotangents, their weights and the weights' gradients travel in one call.
    assert program.targets[5:] == ["dispatch_start", "done", "combine_start", "done"]
