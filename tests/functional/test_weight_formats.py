"""A format that packs two 4-bit codes into a byte, added from outside, serves wherever a projection does."""

import dataclasses

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.ops import fp8, weight_formats
from deltafold.models.projections import map_projections
from support.decoding_models import EXPERTS, perturbed, random_model, words


class Nibbles(weight_formats.WeightFormat):
    quantized, side_leaves = True, ("step",)

    def shape(self, weight):
        return (*weight.shape[:-1], 2 * weight.shape[-1])

    def encode(self, weight):
        step = weight.abs().amax(-1, keepdim=True) / 7
        codes = (weight / step + 8).round().to(torch.uint8)
        return {"format": self, "weight": codes[..., ::2] * 16 + codes[..., 1::2], "step": step}

    def decode(self, weight, step, *, dtype, run):
        return ((torch.stack([weight // 16, weight % 16], -1).flatten(-2).float() - 8) * step).to(dtype)


NIBBLES = weight_formats.register(Nibbles)


@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "experts"])
def test_a_new_format_trains_lora_decodes_and_merges(experts, backend):
    ckpt = random_model(**experts)
    config, batch = dataclasses.replace(ckpt.config, mtp_blocks=()), F.pack([words(0, 9)])

    def pack(path, projection):
        return NIBBLES.encode(projection["weight"]) if models.fp8.quantizable(path) else projection

    packed = map_projections(pack, {key: node for key, node in ckpt.params.items() if key != "mtp"})
    dense, adapter = models.fp8.expand(packed), perturbed(models.lora.init(config, 2, alpha=1))
    assert weight_formats.quantized_leaves(packed) and not weight_formats.quantized_leaves(dense)

    def step(base, run):
        return F.value_and_grad(lambda a: models.loss(config, models.lora.attach(base, a), batch, run=run)[0])(adapter)

    F.testing.assert_close(step(packed, F.Run(backend)), step(dense, F.Run("reference")))
    attached = models.lora.attach(packed, adapter)
    merged = models.fp8.expand(models.lora.merge(attached))
    F.testing.assert_close(merged, models.lora.merge(models.lora.attach(dense, adapter)))
    run = F.Run(backend)
    scores, _ = models.prefill(config, attached, models.init_cache(config, attached, 1, 16), [words(0, 9)], run=run)
    F.testing.assert_close(scores[0], models.logits(config, attached, batch)[0, -1])


def test_codes_of_another_type_are_not_read_as_fp8():
    codes, scale = fp8.quantize(torch.randn(4, 8))
    for wrong in codes.view(torch.uint8), codes.float():
        with pytest.raises(F.InputError, match="float8_e4m3fn"):
            F.linear({"weight": wrong, "scale": scale}, torch.ones(8))


def test_a_misspelt_key_is_warned_of(caplog):
    F.linear({"weight": torch.ones(2, 2), "input_norm": torch.ones(2)}, torch.ones(2))
    assert not caplog.records
    F.linear({"weight": torch.ones(2, 2), "biass": torch.ones(2)}, torch.ones(2))
    assert "Did you mean 'bias'" in caplog.text


def test_the_default_device_leaves_no_trace_in_fp8():
    codes, scale = fp8.quantize(weight := torch.randn(4, 8))
    with torch.device("meta"):
        assert fp8.dequantize(codes.to("meta"), scale.to("meta"), torch.float32).is_meta
    F.testing.assert_close(fp8.dequantize(codes, scale, torch.float32), weight, 0.06)
