"""The encoders and the rotary positions, against transformers and torch's own layers."""

import dataclasses
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, gelu, pad
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.ops import portable
from deltafold.models import encoders, stored_names
from deltafold.models.encoder_configs import TimeSeries
from support.decoding_models import perturbed
from support.media import (
    IMAGE,
    VIDEO,
    document,
    noise,
    oracle_inputs,
    packed,
    random_vision_qwen,
    small_multimodal,
    wave,
)
from support.model_comparison import assert_logits_and_gradients_match
from support.model_folders import assert_same_bytes, read_tensors
from support.oracles import relative_error

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def mixed_documents(vision):
    images = [vision.image(noise(*size)) for size in ((64, 96), (32, 32), (224, 32), (64, 96))]
    return [
        document(2, images[0], 5, vision.video(noise(5, 64, 32)), 3, images[1], 4),
        document(7),
        document(images[2], images[3], 6),
    ]


def stored(config, tree):
    """The leaves of a tree like the parameters, under their names in a checkpoint."""
    spec = F.tree.paths(models.spec(config))
    return {
        piece.name: leaf[piece.slices].reshape(piece.shape)
        for path, leaf in F.tree.paths(tree).items()
        for piece in stored_names.pieces(path, spec[path])
    }


def assert_same_logits(ckpt, model):
    documents = mixed_documents(ckpt.config.vision)
    batch = packed(documents)
    expected = [model(**oracle_inputs(*each), use_cache=False).logits[0] for each in documents]
    for ours, theirs in zip(F.unpack(batch, models.logits(ckpt.config, ckpt.params, batch)), expected, strict=True):
        assert relative_error(ours, theirs.detach()) < 1e-4
    return documents, batch, expected


@pytest.mark.parametrize("options", [{}, {"moe": True}, YARN], ids=["dense", "moe", "yarn"])
def test_logits_every_gradient_and_greedy_tokens(tmp_path, options):
    model = random_vision_qwen(tmp_path, **options)
    ckpt = runtime.load(tmp_path, encoders=True)
    documents, batch, expected = assert_same_logits(ckpt, model)
    targets = torch.tensor([-100 if token in (IMAGE, VIDEO) else token for ids, _ in documents for token in ids[1:]])
    loss = cross_entropy(torch.cat([logits[:-1] for logits in expected]), targets)
    loss.backward()

    value, grads = F.value_and_grad(lambda params: models.loss(ckpt.config, params, batch)[1]["ce"])(ckpt.params)
    found = stored(ckpt.config, grads)
    assert len(batch.tokens) == 1 and relative_error(value, loss.detach()) < 1e-5
    for name, weight in model.named_parameters():
        assert relative_error(found.pop(stored_names.canonical(name)), weight.grad) < 1e-4, name
    assert not found

    engine = runtime.Engine(ckpt)
    requests = [engine.submit(ids, 8, media=items, stop_tokens=[]) for ids, items in documents]
    while engine.busy:
        engine.step()
    for request, each in zip(requests, documents, strict=True):
        model.model.rope_deltas = None
        tokens = model.generate(**oracle_inputs(*each), max_new_tokens=8, suppress_tokens=[IMAGE, VIDEO])
        assert request.tokens == tokens[0, -8:].tolist()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "truncate": False, "beta_fast": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_scaling_in_llama(tmp_path, rope):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=1,
        initializer_range=0.2, max_position_embeddings=256,
        rope_parameters={"rope_theta": 100.0, "original_max_position_embeddings": 32, **rope},
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "theirs")
    ckpt = runtime.load(tmp_path / "theirs")
    runtime.save(dataclasses.replace(ckpt, source=None), tmp_path / "ours")  # with a config.json of our own making
    assert_logits_and_gradients_match(
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "ours"), tmp_path / "theirs"
    )
    assert_logits_and_gradients_match(
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "theirs"), tmp_path / "ours"
    )


def test_an_image_spreads_its_positions_over_rows_and_columns():
    image = small_multimodal().config.vision.image(noise(64, 96))
    batch = F.pack([[7], [1, 2, *[IMAGE] * 6, 3, 4]], media=[[], [image]])
    assert batch.context.rotary_positions[:, 0, 1:].tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6],
    ]
    assert batch.labels[0].tolist() == [-100, -100, 2, *[-100] * 6, 3, 4]


def test_the_mtp_head_reads_the_images_vectors_and_not_the_placeholders_embedding():
    ckpt = small_multimodal()
    batch, options = packed(mixed_documents(ckpt.config.vision)), models.LossOptions(mtp_depth=2, mtp_detach_head=True)
    untied = dataclasses.replace(ckpt.config, tied_head=False)
    params = ckpt.params | {"head": {"weight": ckpt.params["embed"]["weight"].clone()}}
    grads = F.value_and_grad(lambda params: models.loss(untied, params, batch, options=options)[0])(params)[1]
    assert grads["mtp"][0]["join"]["weight"].any() and not grads["embed"]["weight"][[IMAGE, VIDEO]].any()


@pytest.mark.parametrize(
    "name, count", [("qwen3.5-0.8b", 100_592_896), ("qwen3.5-4b", 333_514_240), ("intern-s2-preview", 577_860_288)]
)
def test_the_released_encoders_sizes(name, count):
    spec = encoders.spec(models.preset(name, encoders=True))
    assert sum(math.prod(param.shape) for param in F.tree.leaves(spec)) == count
    assert not models.preset(name).encoders


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
@torch.no_grad()
def test_transformers_and_peft_load_what_we_write(tmp_path, preset):
    runtime.save(small_multimodal(preset), tmp_path / "model")
    ckpt = runtime.load(tmp_path / "model", encoders=True)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert all(key.startswith(("mtp.", "model.time_series.")) for key in report["unexpected_keys"])
    assert_same_logits(ckpt, model)

    ckpt = runtime.load(tmp_path / "model", encoders=["vision"])
    adapter = perturbed(models.lora.init(ckpt.config, rank=2, alpha=1, targets="all-linear,encoders"))
    runtime.save_adapter(dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, adapter)), tmp_path / "lora")
    adapted = runtime.load(tmp_path / "model", adapter=tmp_path / "lora")
    assert_same_logits(adapted, peft.PeftModel.from_pretrained(model, tmp_path / "lora"))
    assert sum(".visual." in name for name in read_tensors(tmp_path / "lora")) == 2 * (2 * 4 + 2)


@torch.no_grad()
def test_we_load_pefts_adapter_of_all_linear_layers(tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(random_vision_qwen(tmp_path / "model"), config)
    model.save_pretrained(tmp_path / "lora")
    assert_same_logits(runtime.load(tmp_path / "model", adapter=tmp_path / "lora"), model)


def test_work_on_text_loads_no_encoder_and_still_exports_them(tmp_path):
    runtime.save(small_multimodal(), tmp_path / "model")
    ckpt = runtime.load(tmp_path / "model")
    assert not ckpt.config.encoders and ckpt.params.keys() == {"embed", "layers", "norm", "mtp"}
    runtime.save(ckpt, tmp_path / "copy")
    assert_same_bytes(read_tensors(tmp_path / "copy"), read_tensors(tmp_path / "model"))
    with pytest.raises(F.InputError, match="encoders=True"):
        models.logits(ckpt.config, ckpt.params, packed(mixed_documents(ckpt.processor.encoders["vision"])))


class SeriesOracle(nn.Module):
    """Intern-S2-Preview's encoder, for one series, from the layers of torch and Whisper."""

    def __init__(self, sizes, hidden):
        super().__init__()
        width, output = sizes.hidden_size, sizes.output_size
        whisper = transformers.WhisperConfig(
            d_model=width,
            encoder_attention_heads=sizes.heads,
            encoder_ffn_dim=sizes.mlp_size,
            attn_implementation="eager",
        )
        window_layer = nn.TransformerEncoderLayer(128, 8, dropout=0.0, batch_first=True)
        self.encoder_embed = nn.ModuleDict(
            {"conv": nn.Conv1d(1, 128, 5, padding=2), "transformer_encoder": nn.TransformerEncoder(window_layer, 1)}
        )
        self.encoder = nn.ModuleDict({
            "adapt_in": nn.Linear(256, 80), "conv1": nn.Conv1d(80, width, 3, 1, 1),
            "conv2": nn.Conv1d(width, width, 3, 2, 1), "embed_positions": nn.Embedding(sizes.max_positions, width),
            "layers": nn.ModuleList(WhisperEncoderLayer(whisper) for _ in range(sizes.layers)),
            "layer_norm": nn.LayerNorm(width), "adapt_out": nn.Linear(width, output),
        })  # fmt: skip
        self.projector = nn.ModuleDict(
            {
                "layer_norm": nn.LayerNorm(output),
                "linear_1": nn.Linear(output, hidden),
                "linear_2": nn.Linear(hidden, hidden),
            }
        )

    def forward(self, values, stride):
        embed, encoder, projector = self.encoder_embed, self.encoder, self.projector
        x = torch.tensor((values - values.mean(0)) / (values.std(0) + 1e-8)).float().double()
        count, x = math.ceil(len(x) / stride) - 1, pad(x, (0, 0, 0, 2 * stride))
        x = torch.stack([x[n * stride : (n + 2) * stride] for n in range(count)]).reshape(-1, 1, 2 * stride)
        angles = torch.arange(2 * stride)[:, None] * 1e4 ** (-torch.arange(64).double() / 64)
        x = embed.conv(x).relu().mT + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        x = embed.transformer_encoder(x).view(count, -1, 128).mean(1)[: count // 2 * 2].view(1, -1, 256)
        x = gelu(encoder.conv2(gelu(encoder.conv1(encoder.adapt_in(x).mT)))).mT
        x = x + pad(encoder.embed_positions.weight, (0, 0, 0, x.shape[1]))[: x.shape[1]]
        causal = torch.full((1, 1, x.shape[1], x.shape[1]), -math.inf).triu(1)
        for layer in encoder.layers:
            x = layer(x, causal)
        x = projector.layer_norm(encoder.adapt_out(encoder.layer_norm(x)))
        return projector.linear_2(gelu(projector.linear_1(x)))[0]


@pytest.mark.parametrize("remat", [False, True])
def test_packed_series_equal_each_alone_with_every_gradient(remat):
    sizes = dataclasses.replace(small_multimodal().config.time_series, max_positions=5)
    ckpt = small_multimodal(time_series=sizes)
    config, params = ckpt.config, F.tree.map(torch.Tensor.double, ckpt.params)
    oracle = SeriesOracle(sizes, config.hidden_size).double()
    weights = stored(config, {"time_series": params["time_series"]})
    oracle.load_state_dict({name.removeprefix("model.time_series."): leaf for name, leaf in weights.items()})
    cases = [(wave(45, 2), 10, 3), (wave(61, 3), 1, 2), (wave(7), 10, 3), (wave(130), 100, 24)]  # with rate and stride
    items = [sizes.series(values, rate) for values, rate, _ in cases]
    batch = packed([document(1, *items[:3]), document(items[3], 2)])
    expected = torch.cat([oracle(values, stride) for values, _, stride in cases])
    cotangent = torch.randn(expected.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected.backward(cotangent)

    def projected(encoder):
        vectors = models.embed(config, params | encoder, batch, run=F.Run(remat=remat))[batch.tokens == sizes.token]
        return (vectors * cotangent).sum(), vectors

    (_, vectors), grads = F.value_and_grad(projected, has_aux=True)({"time_series": params["time_series"]})
    assert relative_error(vectors, expected.detach()) < 1e-7
    for name, grad in stored(config, grads).items():  # transformers takes its softmax in float32
        assert relative_error(grad, oracle.get_parameter(name.removeprefix("model.time_series.")).grad) < 1e-5, name


def series_by_formula(steps, channels, rate):
    """The vectors of a series, where weights and values are those with which LMDeploy's module was run."""
    sizes = TimeSeries(
        token=1,
        start_token=2,
        end_token=3,
        layers=2,
        hidden_size=16,
        heads=2,
        mlp_size=32,
        max_positions=4,
        output_size=12,
    )
    config = models.preset("tiny", hidden_size=8, time_series=sizes)

    def leaf(path, param):
        i = torch.arange(math.prod(param.shape)).view(param.shape)
        u = (31 * i**2 + 17 * i + 101 * sum(path.encode())) % 2003 / 1001 - 1
        return 2 * u / u.shape[1] ** 0.5 if u.ndim > 1 else path.endswith("weight") + u / 10

    params = models.init(config) | {"time_series": F.tree.map_with_path(leaf, models.spec(config)["time_series"])}
    t, c = np.ogrid[:steps, :channels]
    item = sizes.series(np.sin(0.002 * (c + 1) * t**2 + c) + 0.01 * (c + 1) * t, rate)
    return models.embed(config, params, F.pack([[1] * item.token_count], media=[[item]]))[0]


def test_the_series_encoder_gives_the_values_of_lmdeploys():
    vectors = series_by_formula(45, 2, 10)
    assert vectors.shape == (4, 8)
    assert vectors[0, :4].tolist() == pytest.approx([-1.850467, 0.634048, -1.077123, 0.408121], abs=1e-5)
    assert vectors[2, 4:].tolist() == pytest.approx([-1.105606, 0.488831, 1.47507, -0.587657], abs=1e-5)


@pytest.mark.parametrize("rate, stride", [(1, 2), (10, 3), (100, 24), (250, 99), (1000, 159), (2000, 160)])
def test_a_series_stride_is_rounded_in_float32(rate, stride):
    sizes = models.preset("tiny-multimodal").time_series
    item = sizes.series(wave(8000), rate)
    assert item.values.shape[1] == 2 * stride
    assert item.token_count == sizes.token_count(8000, rate) == ((math.ceil(8000 / stride) - 1) // 2 + 1) // 2


def test_each_back_end_with_recomputation_gives_the_references_gradients(backend):
    ckpt = small_multimodal()
    batch = packed(
        [document(2, ckpt.config.vision.image(noise(32, 64)), ckpt.config.time_series.series(wave(24), 1), 3)]
    )
    gradient = F.value_and_grad(lambda params, run: models.loss(ckpt.config, params, batch, run=run)[0])
    found, expected = (
        F.tree.paths(gradient(ckpt.params, run)[1]) for run in (F.Run(backend, True), F.Run("reference"))
    )
    for path, grad in found.items():
        assert relative_error(grad, expected[path]) < 1e-3, path


def test_a_norms_gradient_in_bfloat16_is_summed_without_loss_over_many_patches():
    ckpt = small_multimodal()
    batch = packed([document(ckpt.config.vision.image(noise(512, 1024)))])
    gradient = F.value_and_grad(lambda params: models.embed(ckpt.config, params, batch).float().sum())
    exact, rounded = (
        gradient(F.tree.map(cast, ckpt.params))[1]["vision"]["merger"]["norm"]["bias"]
        for cast in (torch.Tensor.float, torch.Tensor.bfloat16)
    )
    assert relative_error(rounded, exact) < 2e-2


def test_gelu_written_out_for_other_devices_equals_torchs(monkeypatch):
    x = torch.linspace(-6, 6, 101)
    expected = gelu(x)
    monkeypatch.setattr(torch.Tensor, "device", torch.device("meta"), raising=False)
    monkeypatch.setattr(torch.nn.functional, "gelu", None)
    assert relative_error(portable.exact_gelu(x), expected) < 1e-6
