"""What a script may hand to the model functions, apart from the trainer and the engine."""

from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from support.decoding_models import random_model, words


@pytest.mark.parametrize("given_as", [list, torch.tensor])
def test_a_differentiated_function_may_pack_its_own_batch(given_as):
    config = models.preset("tiny-multimodal", layers=1)
    params, pixels = models.init(config), torch.rand(32, 64, 3, generator=torch.Generator().manual_seed(0))

    def loss(pixels):
        image = config.vision.image(pixels)
        documents = [given_as([7, *[image.token] * image.token_count, *words(0, 5)]), given_as(words(1, 4))]
        return models.loss(config, params, F.pack(documents, media=[[image], []]))[0]

    expected = F.value_and_grad(loss)(pixels)[1]
    assert expected.any()
    F.testing.assert_close(torch.func.grad(loss)(pixels), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"advantages": [1.0, -1.0]}, "must be a tensor of 2, one a document, not a list"),
        ({"clip": 0.2}, "two numbers"),
        ({"clip": (-0.2, 0.2)}, "at least 0"),
        ({"beta": -0.1}, "at least 0"),
    ],
)
def test_the_policy_loss_names_a_wrong_argument(arguments, message):
    ckpt, batch = random_model(), F.pack([words(0, 5), words(1, 6)])
    loss = partial(models.policy_loss, ckpt.config, ckpt.params, batch, advantages=torch.tensor([1.0, -1.0]))
    with pytest.raises(F.InputError, match=message):
        loss(**arguments)


def test_a_step_without_labels_has_a_finite_preference_loss():
    ckpt, documents = random_model(), [words(0, 5), words(1, 6)]
    batch = F.pack(documents, labels=[[-100] * len(ids) for ids in documents])
    loss, metrics = models.preference_loss(ckpt.config, ckpt.params, batch, kind="simpo", pairs=1, chosen_tokens=0)
    torch.testing.assert_close(loss, -torch.nn.functional.logsigmoid(torch.tensor(-0.5)))
    assert metrics["sft"] == 0
