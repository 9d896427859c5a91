"""Multi-token prediction against a naive version: one document at a time, on transformers' layers and stored names."""

import copy
from functools import partial

import pytest
import torch
from torch.func import functional_call

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models import stored_names
from support.model_folders import release, write_folder
from support.oracles import random_documents, random_qwen, relative_error

DOCUMENTS = random_documents(17, 2, 9, 4)
LABELS = [[-100] * 5 + DOCUMENTS[0][5:11] + [-100] + DOCUMENTS[0][12:], *DOCUMENTS[1:]]


def naive_logits(model, head_weights, document, options):
    """The main logits [T, V], and for each depth k those of rows 0 to T - k - 1."""
    text, ids, seen = model.model, torch.tensor(document), []
    hook = text.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    normed = text(input_ids=ids[None], use_cache=False).last_hidden_state
    hook.remove()
    state, embedded = normed if options.mtp_normed_input else seen[0], text.embed_tokens(ids)[None]
    if options.mtp_detach_inputs:
        state, embedded = state.detach(), embedded.detach()
    head = model.lm_head.weight.detach() if options.mtp_detach_head else model.lm_head.weight

    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + weight)

    drafts = []
    for depth in range(1, min(options.mtp_depth, len(ids) - 1) + 1):
        own, rows = head_weights(depth), len(ids) - depth
        pair = [
            norm(embedded[:, depth:], own["pre_fc_norm_embedding.weight"]),
            norm(state[:, :rows], own["pre_fc_norm_hidden.weight"]),
        ]
        x = torch.cat(pair, -1) @ own["fc.weight"].T
        arguments = {
            "position_embeddings": text.rotary_emb(x, torch.arange(rows).expand(3, 1, rows)),
            "attention_mask": torch.full((rows, rows), -torch.inf).triu(1)[None, None],
        }
        layer = {name: own[name] for name, _ in text.layers[-1].named_parameters()}
        state = norm(functional_call(text.layers[-1], layer, x, arguments), own["norm.weight"])
        drafts.append(state[0] @ head.T)
    return model.lm_head(normed)[0], drafts


def naive_loss(model, head_weights, options):
    depth, main, by_depth, chains = options.mtp_depth, [], [[] for _ in range(options.mtp_depth)], []
    for document, labels in zip(DOCUMENTS, LABELS, strict=True):
        logits, drafts = naive_logits(model, head_weights, document, options)
        for t in range(len(document) - 1):
            ahead = labels[t + 1 :]
            if ahead[0] != -100:
                main.append(-logits[t].log_softmax(-1)[ahead[0]])
            for k, label in enumerate(ahead[1 : depth + 1]):
                if label != -100:
                    by_depth[k].append(-drafts[k][t].log_softmax(-1)[label])
            if len(ahead) > depth and -100 not in ahead[1 : depth + 1]:
                pairs = [(logits[t + k + 1].softmax(-1).detach(), drafts[k][t].softmax(-1)) for k in range(depth)]
                chains.append(torch.stack([torch.minimum(p, q).sum() for p, q in pairs]))
    metrics = {"ce": torch.stack(main).mean()}
    if options.mtp_loss == "tv":
        metrics |= {"mtp": 1 - torch.stack(chains).cumprod(1).mean(), "mtp_acceptance": torch.stack(chains).mean(0)}
    else:
        each = torch.stack([torch.stack(losses).mean() for losses in by_depth])
        metrics |= {"mtp": each.mean(), "mtp_ce": each}
    return metrics["ce"] + options.mtp_weight * metrics["mtp"], metrics


@pytest.mark.parametrize(
    ("moe", "heads", "changes"),
    [
        (False, 1, {"mtp_depth": 1}),
        (True, 1, {"mtp_depth": 3}),
        (False, 2, {"mtp_depth": 2, "mtp_normed_input": False}),
        (False, 1, {"mtp_depth": 2, "mtp_detach_inputs": True}),
        (False, 1, {"mtp_depth": 1, "mtp_loss": "tv", "mtp_detach_head": True}),
        (False, 2, {"mtp_depth": 2, "mtp_loss": "tv", "mtp_normed_input": False}),
        (True, 1, {"mtp_depth": 4, "mtp_loss": "tv", "mtp_detach_inputs": True, "mtp_detach_head": True}),
    ],
    ids=str,
)
def test_values_and_gradients(tmp_path, moe, heads, changes):
    model, options = random_qwen(moe=moe), models.LossOptions(mtp_weight=2.0, balance_weight=0.0, **changes)
    tensors, settings = release(model, torch.float32)
    shapes = {name: p.shape for name, p in model.model.layers[-1].named_parameters()}
    outside = {name[4:]: x.shape for name, x in tensors.items() if name.startswith("mtp.") and "layers" not in name}
    torch.manual_seed(0)
    own = [{n: (0.2 * torch.randn(s)).requires_grad_() for n, s in (shapes | outside).items()} for _ in range(heads)]
    stored = {
        f"mtp.{name}" if name in outside and not number else f"mtp.layers.{number}.{name}": weight
        for number, head in enumerate(own)
        for name, weight in head.items()
    }
    ckpt = runtime.load(write_folder(tmp_path, model.state_dict() | stored, settings))

    expected, expected_metrics = naive_loss(model, lambda depth: own[min(depth, heads) - 1], options)
    expected.backward()
    grad_fn = F.value_and_grad(partial(models.loss, ckpt.config, options=options), has_aux=True)
    (loss, metrics), grads = grad_fn(ckpt.params, F.pack(DOCUMENTS, length=20, labels=LABELS))
    assert relative_error(loss, expected) < 1e-5
    for name, value in expected_metrics.items():
        assert relative_error(metrics[name], value) < 1e-5, name
    wanted, spec = dict(model.named_parameters()) | stored, F.tree.paths(models.spec(ckpt.config))
    for path, grad in F.tree.paths(grads).items():
        for piece in stored_names.pieces(path, spec[path]):
            error = relative_error(grad[piece.slices].reshape(piece.shape), wanted.pop(piece.name).grad)
            assert error < 1e-4, piece.name
    assert not wanted


@pytest.mark.parametrize("kind", ["ce", "tv"])
def test_nothing_crosses_a_document_boundary(kind):
    """The first document is unsupervised, so no token of its own may get a gradient or change the loss."""
    config = models.preset("tiny", layers=1, tied_head=False)
    params, options = models.init(config), models.LossOptions(mtp_depth=3, mtp_loss=kind)
    low, middle, high = list(range(1, 8)), list(range(100, 109)), list(range(200, 206))
    grad_fn = F.value_and_grad(partial(models.loss, config, options=options), has_aux=True)
    packed = F.pack([low, middle, high], labels=[[-100] * 7, middle, [-100] * 6])
    (_, metrics), grads = grad_fn(params, packed)
    assert set(grads["embed"]["weight"].abs().sum(1).nonzero()[:, 0].tolist()) <= set(middle)
    torch.testing.assert_close(metrics, grad_fn(params, F.pack([middle]))[0][1])


@pytest.mark.parametrize("kind", ["ce", "tv"])
def test_documents_too_short_for_any_draft_add_nothing(kind):
    config = models.preset("tiny", layers=1)
    loss = partial(models.loss, config, options=models.LossOptions(mtp_depth=2, mtp_loss=kind))
    (_, metrics), grads = F.value_and_grad(loss, has_aux=True)(models.init(config), F.pack([[1, 2], [3]]))
    assert metrics["mtp"] == 0
    assert not any(grad.any() for grad in F.tree.leaves(grads["mtp"]))


def test_adding_heads():
    full = models.preset("tiny-moe", layers=4)
    bare = full.with_mtp_heads(0)
    params = models.init(bare, dtype=torch.bfloat16)
    before = copy.copy(params)
    config, added = models.add_mtp(bare, params)
    assert config == full and params.keys() == before.keys()
    torch.testing.assert_close(added, models.init(full, dtype=torch.bfloat16), rtol=0, atol=0)
    assert models.add_mtp(config, added)[1] is added

    config, three = models.add_mtp(config, added, heads=3)
    assert len(config.mtp_blocks) == 3
    torch.testing.assert_close(three["mtp"][2], added["mtp"][0], rtol=0, atol=0)
    assert len({leaf.data_ptr() for leaf in F.tree.leaves(three)}) == len(F.tree.leaves(three))
