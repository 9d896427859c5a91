import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel
from support.sharding_cases import assert_same, packed, perturbed, short_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["tiny", "tiny-moe"])
def test_per_example_gradients_equal_those_of_each_document_alone(name):
    (config, params), batch = short_model(name), packed([[7, 4], [7]], 12)
    grad_fn = F.value_and_grad(partial(models.loss, config), has_aux=True)
    documents = zip(F.unpack(batch, batch.tokens), F.unpack(batch, batch.labels), strict=True)
    expected = [grad_fn(params, F.pack([tokens], labels=[labels])) for tokens, labels in documents]
    results = parallel.per_example(grad_fn)(params, batch)
    assert_same(parallel.unstack(results), expected)
    norms = parallel.per_example(lambda *args: F.global_norm(grad_fn(*args)[1]), chunk=1)(params, batch)
    assert_same(norms, torch.stack([F.global_norm(grads) for _, grads in expected]))


def test_an_ensemble_equals_its_members():
    (config, params), batch = short_model("tiny-moe"), packed([[7, 4]], 12)
    members = [perturbed(params, seed) for seed in range(2)]
    grad_fn = F.value_and_grad(partial(models.loss, config), has_aux=True)
    results = parallel.ensemble(grad_fn)(parallel.stack(members), batch)
    assert_same(parallel.unstack(results), [grad_fn(member, batch) for member in members])


def test_adapters_trained_together_equal_separate_runs():
    """In float64, because AdamW magnifies the rounding in which vmap's operators differ from the loop's."""
    (config, base), batch, rates = short_model("tiny"), packed([[7, 4]], 12), torch.tensor([1e-3, 1e-2]).double()
    members = [models.lora.init(config, rank=2, dropout=0.1, seed=seed) for seed in range(2)]
    base, members = F.tree.map(torch.Tensor.double, (base, members))

    def train(adapter, rate):
        optimizer = F.chain(F.clip_by_global_norm(0.1), F.adamw(rate, eps=1e-4))
        state = optimizer.init(adapter)
        for step in range(2):
            loss = partial(models.loss, config, batch=batch, run=F.Run(key=step))
            _, grads = F.value_and_grad(lambda own, loss=loss: loss(models.lora.attach(base, own))[0])(adapter)
            adapter, state, _ = F.step(optimizer, adapter, grads, state)
        return adapter

    together = parallel.ensemble(train, mapped=2)(parallel.stack(members), rates)
    apart = [train(*own) for own in zip(members, rates.tolist(), strict=True)]
    assert_same(parallel.unstack(together), apart, tolerance=1e-9)


def test_members_that_do_not_match_are_refused():
    with pytest.raises(F.InputError, match="'w', whose shapes differ"):
        parallel.stack([{"w": torch.ones(2)}, {"w": torch.ones(3)}])
    with pytest.raises(F.InputError, match=r"0\.b.*parallel\.stack"):
        parallel.ensemble(F.global_norm)({"a": torch.ones(2), "b": torch.ones(3)})
    with pytest.raises(F.InputError, match="'w', whose dtypes differ"):
        parallel.stack([{"w": torch.ones(2)}, {"w": torch.ones(2).bfloat16()}])
    with pytest.raises(F.InputError, match=r"must be a tensor, but '1\.0' is 0\.1"):
        parallel.ensemble(torch.mul, 2)(torch.ones(2), [0.1, 0.2])
    with pytest.raises(F.InputError, match="mapped=2"):
        parallel.ensemble(torch.neg, 2)(torch.ones(2))
    with pytest.raises(F.InputError, match=r"document's length.*F\.unpack"):
        parallel.per_example(lambda _, batch: batch.tokens)({}, F.pack([[1, 2], [3]]))


def example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [
        [float(number) for number in re.findall(r"\d+\.\d+", line)] for line in capsys.readouterr().out.splitlines()
    ]


def test_the_per_example_script(capsys):
    *documents, (clipped,) = example("per_example_gradients.py", capsys)
    assert len({norm for _, norm in documents}) == 4
    assert 0 < clipped <= 1


def test_the_ensemble_script(capsys):
    first, *_, last, (members, mixture) = example("ensemble.py", capsys)
    assert max(last) < min(first)
    assert mixture < members


def test_the_sweep_script(capsys):
    first, *_, last, (rate, loss) = example("lora_sweep.py", capsys)
    assert len(set(first)) == 1 < len(set(last))
    assert rate == 0.01
    assert loss < min(last)
