"""The feed-forward network as one node, for plain weights and for when LoRA adapts all three of its projections."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import REFERENCES
from ...core.run import Run
from ...ops.linear import Params
from ..triton.tiling import by_token
from .kernels import low_rank_swiglu, matmul_swiglu
from .kernels.low_rank_swiglu import Factors
from .projection import Projection, are_plain


def _plain_forward(x: Tensor, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Saved]:
    base, y = matmul_swiglu.forward(x, gate_up)
    return linear(y, down), (x, gate_up, down, base)


def _plain_backward(saved: Saved, needs: Needs, d_out: Tensor) -> Grads:
    x, gate_up, down, base = saved
    d_base, y = matmul_swiglu.backward(d_out, down, base, replay=needs[2])
    d_down = None if y is None else d_out.T @ y
    del y  # before the other gradients are allocated
    return d_base @ gate_up if needs[0] else None, d_base.T @ x if needs[1] else None, d_down


_plain = Kernel(_plain_forward, _plain_backward)


def _opened(args: Saved) -> tuple[Projection, Projection, Factors, float]:
    gate_up = Projection(args)
    down = Projection(gate_up.rest)
    return gate_up, down, Factors(*(factor.contiguous() for factor in (*gate_up.b, *down.a))), gate_up.specs[0].scale


def _adapted_forward(*args: Any) -> tuple[Tensor, Saved]:
    (gate_up, down, factors, scale), x = _opened(args), args[-1]
    (a, thin), base = gate_up.narrowed(x), linear(x, gate_up.dense(x.dtype))
    y, thin_down = low_rank_swiglu.forward(base, thin, factors, scale)
    return down.widened(y, thin_down), (*args, a, thin, base, thin_down)


def _adapted_backward(saved: Saved, needs: Needs, d_out: Tensor) -> Grads:
    gate_up, down, factors, scale = _opened(saved)
    x, a, thin, base, thin_down = down.rest
    d_thin_down, d_b_down = down.low_rank_grads(d_out, thin_down)
    d_base, d_thin, d_factors = low_rank_swiglu.backward(
        base, thin, factors, scale, d_out @ down.dense(x.dtype), d_thin_down
    )
    d_down = d_out.T @ low_rank_swiglu.forward(base, thin, factors, scale)[0] if needs[gate_up.count + 1] else None
    return (
        *gate_up.own_grads(needs, d_base, x, (d_thin, d_factors[:2])),
        *down.as_arguments(d_down, [d_factors.a_down], d_b_down),
        gate_up.pulled_back(d_base, a, d_thin) if needs[-1] else None,
    )


_adapted = Kernel(_adapted_forward, _adapted_backward)


def _adapted_alike(gate_up: Params, down: Params) -> bool:
    """Whether the gate, `up` and `down` each have one update, all of one rank, and the first two of one scale."""
    if [len(own.get("lora", ())) for own in (gate_up, down)] != [2, 1]:
        return False
    (gate, up), (last,) = gate_up["lora"].values(), down["lora"].values()
    rank, size = last["a"].shape
    places = [(pair["spec"].start, len(pair["a"]), *pair["b"].shape) for pair in (gate, up)]
    return (
        places == [(0, rank, size, rank), (size, rank, size, rank)]
        and gate_up["weight"].shape[0] == 2 * down["weight"].shape[1] == 2 * size
        and gate["spec"].scale == up["spec"].scale
        and low_rank_swiglu.fits(size, rank)
    )


def feed_forward(x: Tensor, gate_up: Params, down: Params, *, run: Run = Run()) -> Tensor:
    if x.ndim > 1 and are_plain(x, run, gate_up, down):
        matrices = by_token(x), gate_up["weight"], down["weight"]
        if matmul_swiglu.fits(*matrices):
            return _plain(*matrices).unflatten(0, x.shape[:-1])
    whole = Projection.is_all_of(gate_up, run) and Projection.is_all_of(down, run)
    if not (whole and x.element_size() == 2 and x.ndim > 1 and x.numel() and _adapted_alike(gate_up, down)):
        return REFERENCES["feed_forward"](x, gate_up, down, run=run)  # the same operators, one by one
    y = _adapted(*Projection.arguments(gate_up, x.dtype), *Projection.arguments(down, x.dtype), by_token(x))
    return y.unflatten(0, x.shape[:-1])


OPERATORS: dict[str, Callable[..., Any]] = {"feed_forward": feed_forward}
