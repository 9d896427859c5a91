"""Unit-test a pure function, with no module to build and no state to reset:  pytest examples/test_pure_function.py

chex checks shapes, dtypes and tree structure on torch tensors. For values use `torch.testing` or `F.testing`, because
chex converts them to NumPy, which refuses bfloat16 and tensors that need a gradient.
"""

import chex
import pytest
import torch

from deltafold import functional as F

WIDTH = 8


def token_shift(params, x, context):
    """Blend each token with the one before it in its document, channel by channel: [B, T, D] -> [B, T, D]."""
    previous = x.roll(1, 1) * (context.positions > 0)[..., None]
    return x.lerp(previous, params["blend"].sigmoid())


def inputs(dtype=torch.float32):
    params = F.init({"blend": F.Param((WIDTH,), ("embed",), F.normal(1.0))}, seed=0, dtype=dtype)
    x = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
    return params, x, F.pack([[1, 2, 3], [4, 5], [6, 7, 8, 9]], length=5).context


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shapes_and_dtypes(dtype):
    params, x, context = inputs(dtype)
    chex.assert_shape(token_shift(params, x, context), (2, 5, WIDTH))
    grads = torch.func.grad(lambda params: token_shift(params, x, context).sum())(params)
    chex.assert_trees_all_equal_shapes(grads, params)
    chex.assert_trees_all_equal_dtypes(grads, params)


def test_an_even_blend_is_the_mean_of_neighbours():
    x, context = torch.tensor([[[2.0], [4.0], [8.0]]]), F.pack([[1, 1], [1]]).context
    assert token_shift({"blend": torch.zeros(1)}, x, context).flatten().tolist() == [1.0, 3.0, 4.0]


def test_gradients_match_finite_differences():
    F.testing.check_grads(token_shift, *inputs())


def test_it_is_pure():
    F.testing.assert_pure(token_shift, *inputs())


def test_packed_documents_do_not_see_each_other():
    params, x, _ = inputs()
    table = {"weight": x.flatten(0, 1)}

    def layer(batch):
        return token_shift(params, F.embed(table, batch.tokens), batch.context)

    F.testing.assert_packing_invariant(layer, [[1, 2, 3], [4], [5, 6, 7, 8]])
