"""Sample calls of the training operators, and their comparison with the reference. `doctor --check` runs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..batches.packing import pack
from ..core import tree
from ..core.autodiff import pull_back
from ..core.numerics import widen
from ..core.run import Run
from ..core.tree import Tree
from ..ops import attention, experts, fp8, losses, norms
from ..ops.adamw import AdamLeaf, AdamStep, adamw_update, adamw_update_all
from ..ops.convolution import causal_conv
from ..ops.delta_rule import gated_delta_rule
from ..ops.dropout import dropout
from ..ops.linear import matmul
from ..ops.lora import LowRank
from ..ops.rope import norm_rope, rotary_angles
from ..ops.swiglu import silu_gate, swiglu_linear
from . import relative_error

# Relative L2 errors against a reference of higher precision: a few roundings of the dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
Sample = tuple[Callable[..., Tree], tuple[Any, ...]]


def samples(
    device: torch.device | str, dtype: torch.dtype, lengths: tuple[int, ...] = (1, 63, 64, 65, 200), head_dim: int = 128
) -> dict[str, Sample]:
    """For each operator, a function that takes `run=`, and arguments for it, over documents of these `lengths`."""
    generator = torch.Generator().manual_seed(0)
    context = pack([[0] * length for length in lengths], max(lengths) + 3, device=device).context
    tokens, dim, width, vocabulary = (context.rows, context.length), head_dim, 3 * head_dim, 40 * head_dim + 8
    count = context.rows * context.length

    def random(*shape: int, scale: float = 1.0, kind: torch.dtype = dtype) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, kind)

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator).to(device)

    def weight(*shape: int) -> dict[str, Any]:
        return {"weight": random(*shape, scale=shape[-1] ** -0.5)}

    def adapted(outputs: int, inputs: int, rows: int) -> dict[str, Any]:
        """With an update of the first `rows` outputs, and one of the last."""
        pairs = {
            str(start): {"a": weight(8, inputs)["weight"], "b": random(rows, 8, scale=0.2), "spec": LowRank(start, 2.0)}
            for start in (0, outputs - rows)
        }
        return {**weight(outputs, inputs), "lora": pairs}

    stream, scales, single = random(*tokens, width), random(width, scale=0.3), torch.float32
    head_norm = random(2 * dim, scale=0.3)
    q, k = (norms.l2_norm(random(*tokens, 2, dim)) for _ in "qk")
    g, beta = -random(*tokens, 4, scale=0.1, kind=single).abs(), random(*tokens, 4, kind=single).sigmoid()
    states = random(len(lengths), 4, dim, dim, kind=single)
    rows, head, labels = random(count, width), weight(vocabulary, width)["weight"], integers(vocabulary, count)
    dispatch = experts.Dispatch.of(integers(3, count, 1) * 2 + torch.arange(2, device=device) * 2, 8)  # odd ones idle
    stacked = {"gate_up": weight(8, 2 * dim, width), "down": weight(8, width, dim)}
    codes, block_scales = fp8.quantize(torch.randn(136, 264, generator=generator))
    scalars = torch.tensor([0.5, 0.1, 0.19, 0.0975, 1.0], device=device)

    def dequantized(*, run: Run) -> Tensor:
        return fp8.dequantize(codes.view(torch.uint8).to(device), block_scales.to(device), dtype, run=run)

    adam, moments = AdamStep(scalars, labels[0].int(), 0.9, 0.95, 1e-8), (random(count, width), rows.square() + 0.1)

    def stepped(*tensors: Tensor, run: Run) -> list[Tensor]:
        param, grad, mu, nu = (tensor.detach().clone() for tensor in tensors)
        adamw_update(param, grad, mu, nu, None, adam, 0.1, 7, run=run)
        return [param, mu, nu]

    def all_stepped(*tensors: Tensor, run: Run) -> list[Tensor]:
        param, grad, mu, nu = (tensor.detach().clone() for tensor in tensors)
        parts = zip((slice(0, 1), slice(1, None)), (0.0, 2.0), strict=True)
        leaves = [AdamLeaf(param[part], grad[part], mu[part], nu[part], None, decay, 7) for part, decay in parts]
        adamw_update_all(scalars, leaves, adam, run=run)
        return [param, mu, nu]

    return {
        "rms_norm": (norms.rms_norm, (stream, scales, 1e-6, 1.0)),
        "add_rms_norm": (norms.add_rms_norm, (stream, random(*tokens, width), scales, 1e-6, 1.0)),
        "gated_rms_norm": (
            norms.gated_rms_norm,
            (random(*tokens, 3, dim), random(*tokens, 3, dim), random(dim, kind=single)),
        ),
        "silu_gate": (silu_gate, (random(*tokens, 2 * width), random(*tokens, kind=single))),
        "swiglu_linear": (swiglu_linear, (random(*tokens, 2 * width), None, adapted(dim, width, dim // 4))),
        "dropout": (dropout, (stream, 0.25, 12345, 77)),
        "matmul": (matmul, (stream, adapted(2 * dim, width, dim // 2))),
        "dequantize": (dequantized, ()),
        "causal_conv": (causal_conv, (stream, random(width, 4, scale=0.5), context)),
        "gated_delta_rule": (gated_delta_rule, (q, k, random(*tokens, 4, dim), g, beta, context, states)),
        "norm_rope": (
            lambda x, norm, run: norm_rope(
                x, norm, *rotary_angles(context.positions, dim // 2, 1e7), 1e-6, 1.0, run=run
            ),
            (random(*tokens, 3, 2 * dim), head_norm),
        ),
        "attention": (attention.attention, (*(random(*tokens, number, 2 * dim) for number in (4, 2, 2)), context)),
        "linear_logprobs": (losses.linear_logprobs, (rows, head, labels)),
        "linear_cross_entropy": (losses.linear_cross_entropy, (rows, head, labels, random(count, kind=single).abs())),
        # The gradient jumps where the two probabilities cross. Logits on a coarse grid stay clear of that point.
        "linear_overlap": (losses.linear_overlap, (rows.round(), -rows.round(), (head * 16).round() / 8)),
        "permute": (experts.permute, (rows, dispatch)),
        "combine": (experts.combine, (random(2 * count, width), dispatch)),
        "grouped_matmul": (
            experts.grouped_matmul,
            (random(2 * count, dim), stacked["down"]["weight"], dispatch.counts),
        ),
        "routed_experts": (experts.routed_experts, (rows, stacked, random(count, 2, kind=single).abs(), dispatch)),
        "adamw_update": (stepped, (rows, random(count, width), *moments)),
        "adamw_update_all": (all_stepped, (rows, random(count, width), *moments)),
    }


def _tracked(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
    """The arguments with gradients switched on, and by path the tensors that have one."""

    def track(leaf: Any) -> Any:
        return leaf.detach().requires_grad_() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    args = tree.map(track, args)
    return args, {path: leaf for path, leaf in tree.paths(args).items() if getattr(leaf, "requires_grad", False)}


def values_and_grads(function: Callable[..., Tree], args: tuple[Any, ...], run: Run) -> dict[str, Tensor]:
    """Every result, and every floating-point argument's gradient for fixed random cotangents."""
    (args, inputs), generator = _tracked(args), torch.Generator().manual_seed(1)
    with torch.enable_grad():
        results = tree.leaves(function(*args, run=run))
    cotangents = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in results]
    grads = pull_back(results, cotangents, list(inputs.values()))
    named = {f"result {number}": result.detach() for number, result in enumerate(results)}
    return named | {f"gradient of argument {path}": grad for path, grad in zip(inputs, grads, strict=True)}


def errors(sample: Sample, backend: str = "auto", on_cpu: Sample | None = None) -> dict[str, float]:
    """The relative error of each result and gradient on `backend`, against the reference in float32.

    The reference runs on the sample's own device, or if that is not to be trusted, on the same sample `on_cpu`.
    """
    function, args = on_cpu or sample
    wide = tree.map(lambda leaf: widen(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf, args)
    expected, found = values_and_grads(function, wide, Run("reference")), values_and_grads(*sample, Run(backend))
    return {name: _error(got.to(expected[name].device), expected[name]) for name, got in found.items()}


def _error(got: Tensor, expected: Tensor) -> float:
    """The relative error of floats. For integers it is 0 if all are equal, and otherwise 1."""
    return relative_error(got, expected) if got.is_floating_point() else float(not torch.equal(got, expected))


def forward_and_backward(sample: Sample, run: Run) -> None:
    """The sample's work alone, for timing it: the results serve as their own cotangents."""
    function, args = sample
    args, inputs = _tracked(args)
    with torch.enable_grad():
        results = tree.leaves(function(*args, run=run))
    pull_back(results, [result.detach() for result in results], list(inputs.values()))
