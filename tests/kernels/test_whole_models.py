"""Packing, purity and `torch.func` over whole models, on the reference and on the Triton kernels."""

import dataclasses
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from support import small


def test_packed_documents_get_their_own_logits_and_gradients(backend):
    config, documents = small.hybrid(), small.documents((37, 64, 90))
    params, batch = small.lively(config), F.pack(documents)

    def score(params, batch, run):
        logits = models.logits(config, params, batch, run=run)
        return logits.sin().sum(), logits

    grad_fn = F.value_and_grad(score, has_aux=True)
    (_, logits), grads = grad_fn(params, batch, F.Run(backend))
    alone = [grad_fn(params, F.pack([document]), F.Run("reference")) for document in documents]
    F.testing.assert_close(F.unpack(batch, logits), [own[0] for (_, own), _ in alone])
    F.testing.assert_close(grads, F.tree.map(lambda *parts: sum(parts), *(own for _, own in alone)))

    edited = models.logits(config, params, F.pack([documents[0][::-1], *documents[1:]]), run=F.Run(backend))
    assert torch.equal(edited[:, 37:], logits[:, 37:]) and not torch.equal(edited, logits)


def test_the_convolution_starts_each_document_from_zeros(backend):
    batch, generator = F.pack(small.documents((37, 1, 2, 64, 3))), torch.Generator().manual_seed(0)
    (x, dy), weight = torch.randn(2, 1, 107, 8, generator=generator), torch.randn(8, 4, generator=generator)

    def one_by_one(x, weight):
        padded = (torch.nn.functional.pad(own.T, (3, 0)) for own in F.unpack(batch, x))
        return torch.nn.functional.silu(torch.cat([torch.conv1d(own, weight[:, None], groups=8) for own in padded], 1))

    expected, expected_vjp = torch.func.vjp(lambda *args: one_by_one(*args).T[None], x, weight)
    actual, actual_vjp = torch.func.vjp(partial(F.causal_conv, context=batch.context, run=F.Run(backend)), x, weight)
    torch.testing.assert_close((actual, actual_vjp(dy)), (expected, expected_vjp(dy)))


@pytest.fixture(params=[0, 4], ids=["dense", "experts"])
def model(request):
    config = small.hybrid(request.param, mtp_heads=1)
    config = dataclasses.replace(config, blocks=config.blocks[:1])  # attention comes with the prediction head
    return config, small.lively(config), F.pack(small.documents((5, 3)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_grad_and_vmap_of_grad_equal_a_loop(model, backend):
    config, params, batch = model

    def loss(params, tokens, run=F.Run(backend)):
        return models.loss(config, params, dataclasses.replace(batch, tokens=tokens).with_labels(tokens), run=run)[0]

    tokens = torch.stack([batch.tokens, batch.tokens.flip(1)])
    expected = [F.value_and_grad(loss)(params, own, F.Run("reference"))[1] for own in tokens]
    F.testing.assert_close(torch.func.grad(loss)(params, tokens[0], F.Run(backend, remat=True)), expected[0])
    mapped = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, tokens)
    F.testing.assert_close(mapped, F.tree.map(lambda *leaves: torch.stack(leaves), *expected))


def test_experts_with_some_padding_and_with_nothing_else(backend):
    config = small.hybrid(4)
    config = dataclasses.replace(config, blocks=((models.MOE,),))
    params, adapter = small.lively(config), F.tree.map(lambda leaf: leaf + 0.1, models.lora.init(config, 2))
    batches = F.split(F.pack_rows([[], small.documents((3, 2))], 8), 2)

    def step(backend):
        grad_fn = F.value_and_grad(lambda own, batch: models.loss(config, own, batch, run=F.Run(backend))[0])
        return F.accumulate(grad_fn)(models.lora.attach(params, adapter), batches)

    F.testing.assert_close(step(backend), step("reference"))


def test_no_function_changes_its_inputs(model, backend):
    config, params, batch = model
    options = models.LossOptions(mtp_loss="tv")
    loss = partial(models.loss, config, options=options, run=F.Run(backend))
    F.testing.assert_pure(F.value_and_grad(loss, has_aux=True), params, batch)
    F.testing.assert_pure(partial(models.token_logprobs, config), params, batch, run=F.Run(backend))
