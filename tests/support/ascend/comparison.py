"""Hold the Ascend back end to the reference, in values and gradients."""

import torch

from deltafold import functional as F

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1.5e-2}


def context_of(*rows):
    """A context whose rows hold documents of these lengths; shorter rows end in padding."""
    return F.pack_rows([[[0] * length for length in row] for row in rows], max(map(sum, rows))).context


def assert_matches_reference(f, inputs, dtype):
    """Compare `f(*inputs, run=...)` with the reference in float64, for one random cotangent of each result."""

    def values_and_grads(inputs, backend):
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = F.tree.leaves(f(*leaves, run=F.Run(backend)))
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(y.shape, generator=generator).to(dtype).to(y.dtype) for y in results]
        return {"value": results, "grad": list(torch.autograd.grad(results, leaves, cotangents))}

    actual, expected = values_and_grads(inputs, "ascend"), values_and_grads([x.double() for x in inputs], "reference")
    F.testing.assert_close(actual, expected, TOLERANCE[dtype])
