"""On the reference a model is plain torch, and everywhere it suits the habits of PyTorch and JAX users."""

import copy
import dataclasses
from functools import partial

import chex
import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.ops import attention, losses
from support.decoding_models import EXPERTS, random_model

REFERENCE = F.Run("reference")
BATCH = F.pack([list(b"Documents are packed into"), list(b"rows")], 32)
CURE = r'F.Run\("reference"\)'


@pytest.fixture(params=[{}, EXPERTS], ids=["dense", "experts"])
def model(request):
    ckpt = random_model(**request.param)
    return ckpt.config, F.tree.map(torch.Tensor.double, ckpt.params)


def loss(config, run, params):
    return models.loss(config, params, BATCH, run=run)[0]


def directions(params):
    generator = torch.Generator().manual_seed(0)
    return F.tree.map(lambda leaf: torch.randn(leaf.shape, generator=generator, dtype=leaf.dtype), params)


def differences(f, params, along, step=1e-7):
    ahead, behind = (f(F.tree.map(lambda x, d, s=s: x + s * d, params, along)) for s in (step, -step))
    return F.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


@pytest.mark.parametrize("in_chunks", [False, True])
def test_forward_mode_and_hessian_vector_products(model, in_chunks, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(losses, "CHUNK_LOGITS", 272 * 16)
        monkeypatch.setattr(attention, "QUERY_BLOCK", 16)
    config, params = model
    f, along = partial(loss, config, REFERENCE), directions(params)
    F.testing.assert_close(torch.func.jvp(f, (params,), (along,))[1], differences(f, params, along), 1e-6)

    expected = differences(lambda moved: F.value_and_grad(f)(moved)[1], params, along)
    F.testing.assert_close(torch.func.jvp(torch.func.grad(f), (params,), (along,))[1], expected, 1e-5)
    tracked = F.tree.map(lambda leaf: leaf.clone().requires_grad_(), params)
    grads = torch.autograd.grad(f(tracked), F.tree.leaves(tracked), create_graph=True)
    twice = torch.autograd.grad(grads, F.tree.leaves(tracked), F.tree.leaves(along))
    F.testing.assert_close(twice, F.tree.leaves(expected), 1e-5)


def test_export_and_a_whole_compiled_graph(model):
    config, params = model
    other = dataclasses.replace(BATCH, tokens=BATCH.tokens.flip(1))

    def forward(params, tokens):
        return models.logits(config, params, dataclasses.replace(BATCH, tokens=tokens), run=REFERENCE)

    exported = torch.export.export(F.as_module(forward, params), (BATCH.tokens,)).module()
    compiled = torch.compile(partial(forward, params), fullgraph=True, backend="eager")
    for traced in exported, compiled:
        for batch in BATCH, other:
            F.testing.assert_close(traced(batch.tokens), models.logits(config, params, batch), 1e-10)


def test_a_tuned_back_end_names_the_cure():
    ckpt = random_model()
    f = partial(loss, ckpt.config, F.Run())
    with pytest.raises(NotImplementedError, match=CURE):
        torch.func.jvp(f, (ckpt.params,), (ckpt.params,))
    with pytest.raises(NotImplementedError, match=CURE):
        torch.func.grad(lambda params: torch.func.grad(f)(params)["norm"].sum())(ckpt.params)
    with pytest.raises(F.InputError, match=CURE):
        torch.export.export(F.as_module(f, ckpt.params), ())
    with pytest.raises(Exception, match=CURE):
        torch.compile(f, fullgraph=True, backend="eager")(ckpt.params)


def test_a_module_trains_with_torch_optim_as_the_tree_does():
    ckpt = random_model()
    f, optimizer = partial(loss, ckpt.config, F.Run()), F.sgd(0.1, momentum=0.9)
    module = F.as_module(f, F.tree.map(torch.clone, ckpt.params))
    theirs, params, state = torch.optim.SGD(module.parameters(), 0.1, 0.9), ckpt.params, optimizer.init(ckpt.params)
    for _ in range(2):
        theirs.zero_grad()
        module().backward()
        theirs.step()
        params, state, _ = F.step(optimizer, params, F.value_and_grad(f)(params)[1], state)
    F.testing.assert_close(module.tree(), params, 1e-6)
    assert module.state_dict().keys() == F.tree.paths(params).keys()
    assert copy.deepcopy(module).double()().dtype == torch.float64 and module().dtype == torch.float32
    zeros = {name: torch.zeros_like(leaf) for name, leaf in module.named_parameters()}
    assert torch.func.functional_call(module, zeros, ()) == f(F.tree.map(torch.zeros_like, params))


def test_a_module_holds_adapters_frozen_codes_and_tied_weights():
    ckpt = random_model()
    params = models.lora.attach(models.fp8.quantize(ckpt.config, ckpt.params), models.lora.init(ckpt.config, 2))
    module = F.as_module(partial(models.logits, ckpt.config), params)
    assert torch.equal(module(BATCH), models.logits(ckpt.config, params, BATCH))
    assert {"layers.0.mlp.down.weight", "layers.0.mlp.down.scale"} <= dict(module.named_buffers()).keys()
    weight = torch.ones(2)
    assert len(list(F.as_module(sum, [weight, weight]).parameters())) == 1
    for bad in {"forward": weight}, {"rate": 0.1}, weight:
        with pytest.raises(F.InputError):
            F.as_module(sum, bad)


def test_chex_walks_every_tree_that_is_handed_out():
    ckpt = random_model()

    def trees(size):
        adapter = models.lora.init(ckpt.config, rank=size)
        state = F.master_weights(F.adamw(1e-3)).init(adapter)
        batch, cache = F.pack([[1] * size]), models.init_cache(ckpt.config, ckpt.params, size, 16)
        return adapter, models.lora.attach(ckpt.params, adapter), state, batch, cache

    for first, same, other in zip(trees(2), trees(2), trees(3), strict=True):
        chex.assert_trees_all_equal_shapes_and_dtypes(first, same)
        chex.assert_trees_all_close(first, same)
        with pytest.raises(AssertionError):
            chex.assert_trees_all_equal_shapes(first, other)


@pytest.mark.parametrize("backward_in_autocast", [False, True])
@pytest.mark.parametrize("forward_in_autocast", [False, True])
def test_recomputation_repeats_the_forward_s_autocast(forward_in_autocast, backward_in_autocast):
    x, weight = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))

    def gradient(f):
        tracked = weight.clone().requires_grad_()
        with torch.autocast("cpu", enabled=forward_in_autocast):
            y = f(x @ tracked, tracked).float().sum()
        with torch.autocast("cpu", enabled=backward_in_autocast):
            return torch.autograd.grad(y, tracked)

    def squared(x, weight):
        return (x @ weight).square()

    # Autocast shares one cast of a leaf between its uses, so the two gradients are added in different precisions.
    F.testing.assert_close(gradient(F.remat(squared)), gradient(squared), 4e-3 if forward_in_autocast else 0)
