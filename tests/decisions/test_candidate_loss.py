from dataclasses import replace

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.models.losses.candidates import candidate_cross_entropy, candidate_logits, candidate_loss

LETTERS = torch.arange(65, 91)
DOCUMENTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3], [1, 2], [3, 3, 4, 4, 5]]
TARGETS = torch.tensor([[*row, *[-1] * (26 - len(row))] for row in ([1, 0], [0.2, 0.3, 0.5], [0, 1, 0], [0.5, 0.5])])
CONFIG = models.preset("tiny", tied_head=False, mtp_heads=0)


def test_check_value_and_its_gradient():
    logits = torch.tensor([[2.0, 0.0, -1.0] + [1e4] * 23], requires_grad=True)
    loss = candidate_cross_entropy(logits, torch.tensor([[0.6, 0.3, 0.1] + [-1] * 23]))
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    assert loss.item() == pytest.approx(1.0698460, abs=1e-6)
    assert gradient[0, :3].tolist() == pytest.approx([0.2437947, -0.1858048, -0.0579899], abs=1e-6)
    assert not gradient[0, 3:].any()


def test_packed_questions_equal_torchs_loss_on_each_alone_and_reach_only_their_letters():
    def alone(params):
        rows = [models.logits(CONFIG, params, F.pack([document]))[0, -1, LETTERS] for document in DOCUMENTS]
        pairs = zip(rows, TARGETS, strict=True)
        return sum(torch.nn.functional.cross_entropy(z[t >= 0], t[t >= 0]) for z, t in pairs) / len(DOCUMENTS)

    def packed(params):
        return candidate_loss(CONFIG, params, F.pack(DOCUMENTS, 9), LETTERS, TARGETS)[0]

    params = models.init(CONFIG, dtype=torch.float64)
    loss, grads = F.value_and_grad(packed)(params)
    torch.testing.assert_close((loss, grads), F.value_and_grad(alone)(params), check_dtype=False, rtol=1e-6, atol=1e-7)
    assert grads["head"]["weight"].any(1).nonzero()[:, 0].tolist() == [65, 66, 67]


def test_uneven_micro_batches_add_up_to_the_step():
    params = models.init(CONFIG)
    whole = candidate_loss(CONFIG, params, F.pack(DOCUMENTS), LETTERS, TARGETS)
    weights, cuts = torch.full((4,), 0.25), (slice(1), slice(1, 4))
    parts = [candidate_loss(CONFIG, params, F.pack(DOCUMENTS[s]), LETTERS, TARGETS[s], weights[s]) for s in cuts]
    torch.testing.assert_close(F.tree.map(torch.add, *parts), whole)


def test_scores_of_a_16_bit_model_are_not_rounded_to_16_bits():
    params, batch = models.init(CONFIG, dtype=torch.bfloat16), F.pack(DOCUMENTS[:1])
    exact = models.hidden(CONFIG, params, batch)[:, -1].double() @ params["head"]["weight"][LETTERS].double().T
    torch.testing.assert_close(candidate_logits(CONFIG, params, batch, LETTERS), exact.float())


def test_a_bidirectional_model_reads_a_plain_batch_both_ways():
    causal = replace(CONFIG, blocks=CONFIG.blocks[::-1])  # as the last block, attention would change no last token
    params, batch, instant = models.init(causal), F.pack(DOCUMENTS), replace(causal, bidirectional_prompt=True)
    both_ways = replace(batch, context=replace(batch.context, bidirectional=True))
    expected = torch.stack([own[-1, LETTERS] for own in F.unpack(batch, models.logits(causal, params, both_ways))])
    torch.testing.assert_close(candidate_logits(instant, params, batch, LETTERS), expected)
    assert not torch.allclose(candidate_logits(causal, params, batch, LETTERS), expected, atol=1e-2)
