"""The feed-forward network as one node, for plain weights and for when LoRA adapts all three of its projections."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.context import Context
from ...core.dispatch import note_unfused
from ...core.run import Run
from ...ops.linear import Params, linear
from ...ops.lora import is_adapted
from ...ops.swiglu import swiglu_linear
from ..triton.layer_shapes import Config
from ..triton.matmuls import Matmuls, Weight
from ..triton.tiling import by_token
from . import matmuls
from .kernels import low_rank_swiglu, matmul_swiglu
from .kernels.low_rank_swiglu import Factors
from .projection import Projection, are_plain, shared_input_obstacle


def _plain_forward(x: Tensor, gate_up: Tensor, down: Tensor, products: Matmuls) -> tuple[Tensor, Saved]:
    base, y = matmul_swiglu.forward(x, gate_up)
    return products.forward(y, Weight(down)), (x, gate_up, down, base, products)


def _plain_backward(saved: Saved, needs: Needs, d_out: Tensor) -> Grads:
    x, gate_up, down, base, products = saved
    needs_dx, trains_gate_up, trains_down, _ = needs
    d_base, y = matmul_swiglu.backward(d_out, down, base, replay=trains_down)
    d_down = None if y is None else products.weight_grad(d_out, y)
    del y  # before the other gradients are allocated
    dx = products.input_grad(d_base, Weight(gate_up)) if needs_dx else None
    return dx, products.weight_grad(d_base, x) if trains_gate_up else None, d_down


_plain = Kernel(_plain_forward, _plain_backward)


def _opened(args: Saved) -> tuple[Projection, Projection, Factors, float]:
    gate_up = Projection(args)
    down = Projection(gate_up.rest)
    return gate_up, down, Factors(*(factor.contiguous() for factor in (*gate_up.b, *down.a))), gate_up.specs[0].scale


def _adapted_forward(*args: Any) -> tuple[Tensor, Saved]:
    gate_up, down, factors, scale = _opened(args)
    (x,) = down.rest
    a, thin = gate_up.apply_a(x)
    base = gate_up.matmuls.forward(x, gate_up.weight)
    y, thin_down = low_rank_swiglu.forward(base, thin, factors, scale)
    return down.result(y, thin_down), (*args, a, thin, base, thin_down)


def _adapted_backward(saved: Saved, needs: Needs, d_out: Tensor) -> Grads:
    gate_up, down, factors, scale = _opened(saved)
    x, a, thin, base, thin_down = down.rest
    d_thin_down, d_b_down = down.low_rank_grads(d_out, thin_down)
    d_base, d_thin, d_factors = low_rank_swiglu.backward(
        base, thin, factors, scale, down.matmuls.input_grad(d_out, down.weight), d_thin_down
    )
    d_down = None
    if down.trains_weight(needs[gate_up.count :]):
        d_down = down.matmuls.weight_grad(d_out, low_rank_swiglu.forward(base, thin, factors, scale)[0])
    return (
        *gate_up.parameter_grads(needs, d_base, x, (d_thin, d_factors[:2])),
        *down.as_arguments(d_down, [d_factors.a_down], d_b_down),
        gate_up.pulled_back(d_base, a, d_thin) if needs[-1] else None,
    )


_adapted = Kernel(_adapted_forward, _adapted_backward)


def _adapted_alike(gate_up: Params, down: Params) -> bool:
    """Whether the gate, `up` and `down` each have one update, all of one rank, and the first two of one scale."""
    if [len(params.get("lora", ())) for params in (gate_up, down)] != [2, 1]:
        return False
    (gate, up), (last,) = gate_up["lora"].values(), down["lora"].values()
    rank, size = last["a"].shape
    places = [(pair["spec"].start, len(pair["a"]), *pair["b"].shape) for pair in (gate, up)]
    return (
        places == [(0, rank, size, rank), (size, rank, size, rank)]
        and gate_up["weight"].shape[0] == 2 * Weight.of(down).shape[1] == 2 * size
        and gate["spec"].scale == up["spec"].scale
        and low_rank_swiglu.fits(size, rank)
    )


def feed_forward(config: Config, params: Params, x: Tensor, context: Context | None, run: Run) -> Tensor:
    gate_up, down = params["gate_up"], params["down"]
    if run.decoding or x.ndim < 2 or not x.numel():
        return NotImplemented
    reason = shared_input_obstacle(x, run, gate_up, down)
    if reason is None and (is_adapted(gate_up) or is_adapted(down)):
        if x.element_size() == 2 and _adapted_alike(gate_up, down):
            arguments = *Projection.arguments(gate_up, x.dtype, run), *Projection.arguments(down, x.dtype, run)
            return _adapted(*arguments, by_token(x)).unflatten(0, x.shape[:-1])
        reason = f"it needs 16 bits, and LoRA of one rank up to {low_rank_swiglu.HIGHEST_RANK} on all three projections"
    elif reason is None:
        matrices = by_token(x), gate_up["weight"], down["weight"]
        if matmuls.chosen_by(run).in_fp8(Weight.of(gate_up)):
            return swiglu_linear(linear(gate_up, x, run=run), None, down, run=run)
        if are_plain(x, run, gate_up, down) and matmul_swiglu.fits(*matrices):
            return _plain(*matrices, matmuls.chosen_by(run)).unflatten(0, x.shape[:-1])
        reason = matmul_swiglu.NEEDS
    note_unfused("the MLP's SwiGLU", reason)
    return swiglu_linear(linear(gate_up, x, run=run), None, down, run=run)


OPERATORS: dict[str, Callable[..., Any]] = {"feed_forward": feed_forward}
