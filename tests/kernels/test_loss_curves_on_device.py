"""Hundreds of bfloat16 steps on the tuned kernels end where the reference operators end."""

import pytest
import torch

from deltafold import models, runtime
from deltafold.runtime.training.train_step import Stepper

pytestmark = pytest.mark.device
STEPS, WINDOW = 240, 40
RELEASED_HEADS = {
    "hidden_size": 256, "head_dim": 256, "rotary_dim": 64,
    "delta_key_heads": 2, "delta_value_heads": 4, "delta_key_dim": 128, "delta_value_dim": 128,
}  # fmt: skip


@pytest.mark.parametrize(
    ("preset", "changes", "options", "reached"),
    [
        ("tiny", RELEASED_HEADS, {"precision": "lean"}, [2.8, 2.8]),
        ("tiny-moe", {}, {"precision": "mixed"}, [2.8, 2.8]),
        ("tiny", RELEASED_HEADS, {"lora_rank": 8}, [3.6]),  # the prediction head and the embedding stay random
    ],
)
def test_the_loss_follows_the_reference_back_end(device, preset, changes, options, reached):
    def curves(backend):
        settings = runtime.Settings(steps=STEPS, lr=1e-3, mtp_depth=1, backend=backend, batch=8, **options)
        stepper = Stepper(models.preset(preset, **changes), settings)
        batches = runtime.batches(None, runtime.Tokenizer.byte_level(), rows=8, length=200, epochs=None)
        readings = [stepper.step(next(batches)).wait() for _ in range(STEPS)]
        return torch.tensor([[reading["ce"], reading["mtp"]] for reading in readings]).view(-1, WINDOW, 2).mean(1)

    tuned, reference = curves("auto"), curves("reference")
    print(f"{preset}: main and MTP loss in windows of {WINDOW} steps\n{tuned.T}\nreference\n{reference.T}")
    torch.testing.assert_close(tuned, reference, rtol=0.02, atol=0)
    # Bytes start at 5.6, and their frequencies alone give about 3.2.
    assert all(loss < limit for loss, limit in zip(tuned[-1], reached, strict=False))
