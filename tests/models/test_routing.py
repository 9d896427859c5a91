import dataclasses
from functools import partial
from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.run import Exchange
from support.oracles import random_documents, random_qwen, relative_error

ROWS = [random_documents(3), random_documents(4, 3, seed=1), random_documents(41), random_documents(150, 52, seed=2)]
OPTIONS = models.LossOptions(balance_weight=0.5, router_z_weight=0.1, mtp_depth=2)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    return random_qwen(folder, moe=True), runtime.load(folder)


@pytest.fixture(scope="module")
def model(oracle):
    return models.add_mtp(oracle[1].config, oracle[1].params)


def grad_fn(config, options=OPTIONS, **run):
    return F.value_and_grad(partial(models.loss, config, options=options, run=F.Run(**run)), has_aux=True)


def assert_same_step(actual, expected):
    for path, leaf in F.tree.paths(list(actual)).items():
        assert relative_error(leaf, F.tree.paths(list(expected))[path]) < 1e-4, path


def test_router_losses_follow_their_formulas(oracle):
    model, ckpt = oracle
    balance, z, total = 0, 0, sum(len(document) for row in ROWS for document in row)
    for row in ROWS:
        outputs = [model(torch.tensor([ids]), output_router_logits=True, use_cache=False).router_logits for ids in row]
        for logits in map(torch.cat, zip(*outputs, strict=True)):
            shares = logits.topk(2).indices.flatten().bincount(minlength=6) / (2 * len(logits))
            balance += 6 * (shares * logits.softmax(-1).mean(0)).sum() * len(logits) / total
            z += logits.logsumexp(-1).square().sum() / total
    routers = [layer.mlp.gate.weight for layer in model.model.layers]

    def router_terms(params):
        metrics = models.loss(ckpt.config, params, F.pack_rows(ROWS, 208))[1]
        return metrics["balance"] + 0.1 * metrics["router_z"], metrics

    (_, metrics), grads = F.value_and_grad(router_terms, has_aux=True)(ckpt.params)
    torch.testing.assert_close((metrics["balance"], metrics["router_z"]), (balance, z))
    torch.testing.assert_close(metrics["expert_load"].sum(1), torch.ones(2))
    for layer, expected in zip(grads["layers"], torch.autograd.grad(balance + 0.1 * z, routers), strict=True):
        assert relative_error(layer["moe"]["router"]["weight"], expected) < 1e-4


@pytest.mark.parametrize(("by", "mtp_loss"), [("token", "ce"), ("sample", "tv")])
def test_micro_batches_add_up_to_the_whole_step(model, by, mtp_loss):
    config, params = model
    step = grad_fn(config, dataclasses.replace(OPTIONS, mtp_loss=mtp_loss))
    whole = step(params, F.normalize([F.pack_rows(ROWS, 208)], by)[0])
    pieces = [F.pack_rows([row], sum(map(len, row)) + 5) for row in [*ROWS, []]]
    assert_same_step(F.accumulate(step)(params, F.normalize(pieces, by)), whole)


@pytest.mark.parametrize("remat", [False, True])
def test_padding_reaches_neither_experts_nor_statistics(model, remat, monkeypatch):
    config, params = model
    seen = []

    class Counting(Exchange):
        def experts(self, compute, rows, weights, counts):
            seen.append((len(rows), int(counts.sum())))
            return compute(rows, weights, counts)

    tight = grad_fn(config)(params, F.pack(ROWS[1]))
    shared = mock.Mock(wraps=models.layers.moe.shared_expert)
    monkeypatch.setattr(models.layers.moe, "shared_expert", shared)
    batch = F.pack_rows([[], ROWS[1]], 32)
    noisy = dataclasses.replace(batch, tokens=torch.where(batch.tokens == 0, 99, batch.tokens))
    assert 0 not in ROWS[1][0] + ROWS[1][1]
    assert_same_step(F.accumulate(grad_fn(config, remat=remat, exchange=Counting()))(params, F.split(noisy, 2)), tight)
    assert set(seen) == {(0, 0), (14, 14)}
    assert {len(call.args[2]) for call in shared.call_args_list} == {0, 7}


def test_the_shared_expert_s_dropout_is_the_same_under_every_split(model):
    config, params = model
    adapter = models.lora.init(config, 2, dropout=0.5, targets="shared_expert.*")
    adapter = F.tree.map(lambda leaf: leaf + 0.1, adapter)

    def loss(own, batch):
        return models.loss(config, models.lora.attach(params, own), batch, run=F.Run(key=3))[0]

    batch, step = F.pack_rows([ROWS[0], ROWS[1], ROWS[1][:1]], 7), F.value_and_grad(loss)  # the middle row is full
    assert_same_step(F.accumulate(step)(adapter, F.split(batch, 3)), step(adapter, batch))


def test_vmap_of_grad_equals_a_loop(model):
    config, params = model
    batch = F.pack(ROWS[1], length=10)
    torch.manual_seed(0)
    pair = [params, F.tree.map(lambda leaf: leaf + 0.05 * torch.randn_like(leaf), params)]
    grad = torch.func.grad(lambda own: models.loss(config, own, batch, options=OPTIONS, run=F.Run(remat=True))[0])
    mapped = torch.func.vmap(grad)(F.tree.map(lambda *leaves: torch.stack(leaves), *pair))
    for number, own in enumerate(pair):
        assert_same_step([F.tree.map(lambda leaf: leaf[number], mapped)], [grad_fn(config)(own, batch)[1]])  # noqa: B023


def test_picks_are_counted_exactly_under_autocast(model):
    (config, params), batch = model, F.pack(random_documents(2001))
    with torch.autocast("cpu"):
        load = models.loss(config, params, batch, options=models.LossOptions(mtp_depth=0))[1]["expert_load"]
    assert (load * 2001 * config.experts_per_token).round().sum(-1).tolist() == [2001 * 2] * len(load)
