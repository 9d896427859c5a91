"""Comparing a model folder's logits and every gradient with those of the transformers model that wrote it."""

import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models import stored_names
from support.oracles import oracle_logits, random_documents, relative_error

DOCUMENTS = random_documents(75, 3, 20)


def assert_logits_and_gradients_match(model, folder, documents=DOCUMENTS):
    ckpt, batch = runtime.load(folder), F.pack(documents, length=80)
    expected = [oracle_logits(model, document) for document in documents]
    for ours, theirs in zip(F.unpack(batch, models.logits(ckpt.config, ckpt.params, batch)), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-4
    targets = torch.tensor([token for document in documents for token in document[1:]])
    loss = torch.nn.functional.cross_entropy(torch.cat([logits[:-1] for logits in expected]), targets)
    loss.backward()
    wanted = {stored_names.canonical(name): p.grad for name, p in model.named_parameters() if "visual" not in name}

    value, grads = F.value_and_grad(lambda params: models.loss(ckpt.config, params, batch)[1]["ce"])(ckpt.params)
    assert relative_error(value, loss) < 1e-5
    spec = F.tree.paths(models.spec(ckpt.config))
    for path, grad in F.tree.paths(grads).items():
        for piece in stored_names.pieces(path, spec[path]):
            assert relative_error(grad[piece.slices].reshape(piece.shape), wanted.pop(piece.name)) < 1e-4, piece.name
    assert not wanted
    return models.loss(ckpt.config, ckpt.params, batch)[1], grads
