"""The gated delta rule token by token in float64, and inputs that expose its known traps."""

import torch
from torch.nn.functional import normalize

from deltafold import functional as F
from deltafold.functional.testing.operator_calls import values_and_grads

CASES = ["mild decay", "no decay", "strong decay", "mixed decay", "near-equal keys", "zero beta"]


def recurrence(q, k, v, g, beta, context, initial, run=None):
    group = v.shape[2] // q.shape[2]
    q, k = (x.repeat_interleave(group, 2) for x in (q, k))
    tokens = list(zip(*(x.flatten(0, 1).unbind() for x in (q, k, v, g, beta)), strict=True))
    outputs, finals = [torch.zeros_like(v[0, 0])] * len(tokens), []
    for (start, end), state in zip(context.spans, initial, strict=True):
        for t in range(start, end):
            query, key, value, decay, strength = tokens[t]
            state = state * decay.exp()[:, None, None]
            change = strength[:, None] * (value - (key[:, None] @ state)[:, 0])
            state = state + key[:, :, None] * change[:, None]
            outputs[t] = (query[:, None] @ state)[:, 0] * q.shape[-1] ** -0.5
        finals.append(state)
    return torch.stack(outputs).view(v.shape), torch.stack(finals)


def inputs(case, lengths, heads=(1, 2), dims=(16, 24), dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(len(case))
    context = F.pack([[1] * length for length in lengths], max(lengths) + 2, device=device).context
    shape = (context.rows, context.length)
    q, k = torch.randn(2, *shape, heads[0], dims[0], generator=generator)
    v = torch.randn(*shape, heads[1], dims[1], generator=generator)
    g, beta, coin = torch.rand(3, *shape, heads[1], generator=generator)
    g = {"no decay": 0 * g, "strong decay": 0 * g - 28, "mixed decay": -28.0 * (g < 0.1)}.get(case, -0.1 * g)
    if case == "near-equal keys":
        k, beta = k[:1, :1] + 0.3 * k, 0.9 + 0 * beta
    if case == "zero beta":
        beta = beta * (coin < 0.5)
    initial = torch.randn(len(lengths), heads[1], *dims, generator=generator)
    q, k, v = (x.to(device, dtype) for x in (normalize(q, dim=-1), normalize(k, dim=-1), v))
    return q, k, v, g.to(device), beta.to(device), context, initial.to(device)


def assert_matches_recurrence(args, backend, tolerance):
    """Outputs, final states and every gradient. The padding's outputs belong to nobody, and are left out."""
    context = args[5]
    real = torch.zeros(context.rows * context.length, device=args[0].device).index_fill(0, context.real, 1)

    def rule(*args, run):
        out, state = F.gated_delta_rule(*args, run=run)
        return out * real.view(*out.shape[:2], 1, 1).to(out.dtype), state

    place = "cpu" if args[0].device.type == "npu" else args[0].device  # an NPU has no float64
    exact = tuple(x.to(place).double() if isinstance(x, torch.Tensor) else x for x in args)
    expected = values_and_grads(recurrence, exact, None)
    F.testing.assert_close(values_and_grads(rule, args, F.Run(backend)), expected, tolerance)
