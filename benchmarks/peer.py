"""Time the same workloads on the fastest stack that installs from wheels. Prints a JSON line a figure.

python benchmarks/peer.py [PART...] [--chats FILE] [--warm]

The stack is transformers with FlashQLA and fla for GatedDeltaNet, Liger's norms, SwiGLU, experts and loss, PEFT, and
fused AdamW, all in bfloat16. It compiles for minutes: `--warm` fills the caches, on two layers and with no figures.
"""

import argparse
import contextlib
import io
import os
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # its search takes longer than the whole comparison
if "--warm" in sys.argv:
    os.environ["FLA_CACHE_RESULTS"] = "0"  # tiles that were chosen on a crowded GPU must not be kept

import peft
import torch
import transformers
import triton

if os.environ.get("TRITON_OVERRIDE_ARCH") == "sm80":  # fla chooses its kernels by asking torch, as it is imported
    os.environ["FLA_TILELANG"] = "0"
    triton.runtime.driver.active.get_current_target()  # which must still know the real GPU
    with mock.patch.multiple(torch.cuda, get_device_capability=lambda *_: (8, 0), get_device_name=lambda *_: "A100"):
        import fla  # noqa: F401

from fla.modules import FusedRMSNormGated
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from liger_kernel.transformers import monkey_patch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention, softplus
from torch.nn.utils.rnn import pad_sequence
from workloads import (
    DEFAULT_LENGTH,
    DEFAULT_LORA_RANKS,
    MIXER_DOCUMENTS,
    MIXER_TOKENS,
    TIMED_STEPS,
    WARM_STEPS,
    WORKLOADS,
    chat_batches,
    image_batches,
    mixer_inputs,
    random_batches,
    report,
    report_steps,
    run_each,
    time_both_ways,
)

from deltafold import functional as F
from deltafold import models
from deltafold.functional.batches.media import places_of

LOSS_CHUNK_SETTING = 16  # Liger's default of 1 makes chunks far too small for this vocabulary
WARM_VOCABULARY = 4096  # so that all parts can warm up side by side
Inputs = dict[str, Any]


def convolution(x: torch.Tensor, weight: torch.Tensor, bias: Any = None, activation: Any = None, **more: Any) -> Any:
    y, _ = causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=more.get("cu_seq_lens_q"))
    return y.mT


def packed_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **more: Any) -> tuple[torch.Tensor, None]:
    """transformers packs through the flash-attn package. This is the same kernel, from torch."""
    bounds, longest = more["cu_seq_lens_q"], more["max_length_q"]
    by_token = (x[0].transpose(0, 1) for x in (q, k, v))
    return torch.ops.aten._flash_attention_forward(*by_token, bounds, bounds, longest, longest, 0.0, True, False)[0][
        None
    ], None


def to_float8(layers: Any) -> None:
    """torchao's fastest recipe, one scale for each tensor. It needs torch.compile to fuse its casts."""
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(layers, module_filter_fn=lambda module, _: min(module.weight.shape) >= 1024)
    torch._dynamo.config.recompile_limit = 64  # all shapes share one function
    for module in layers.modules():
        if type(module).__name__ == "Float8Linear":
            module.compile(dynamic=False)


def build(config: models.Config, lora_rank: int, warm: bool, float8: bool = False) -> Any:
    family = "Qwen3_5Moe" if config.experts else "Qwen3_5"
    module = sys.modules[getattr(transformers, f"{family}ForCausalLM").__module__]
    getattr(monkey_patch, f"apply_liger_kernel_to_qwen3_5{'_moe' * bool(config.experts)}")(rope=False, swiglu=True)
    vars(module).update({"causal_conv1d_fn": convolution, f"{family}RMSNormGated": FusedRMSNormGated})
    sizes = {"intermediate_size": config.mlp_size}
    if config.experts:
        sizes = {"num_experts": config.experts, "num_experts_per_tok": config.experts_per_token}
        sizes |= {"moe_intermediate_size": config.expert_size, "shared_expert_intermediate_size": config.expert_size}
    kinds = ["full_attention" if models.ATTENTION in block else "linear_attention" for block in config.blocks]
    kinds = kinds[2:4] if warm else kinds
    settings = getattr(transformers, f"{family}TextConfig")(
        vocab_size=WARM_VOCABULARY if warm else config.vocab_size, hidden_size=config.hidden_size,
        num_hidden_layers=len(kinds), layer_types=kinds,
        num_attention_heads=config.heads, num_key_value_heads=config.kv_heads, head_dim=config.head_dim,
        linear_num_key_heads=config.delta_key_heads, linear_num_value_heads=config.delta_value_heads,
        linear_key_head_dim=config.delta_key_dim, linear_value_head_dim=config.delta_value_dim,
        tie_word_embeddings=config.tied_head, **sizes,
    )  # fmt: skip
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).train()
    if float8:
        to_float8(model.model.layers)
    if lora_rank:
        adapter = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
        return peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    return model


def whole_rows(batch: F.Batch) -> Inputs:
    return {"input_ids": batch.tokens, "labels": batch.labels}


def packed(batch: F.Batch) -> Inputs:
    rows = {**whole_rows(batch), "position_ids": batch.context.positions.long()}
    more = {"cu_seq_lens_q": batch.context.cu_seqlens, "max_length_q": max(batch.context.lengths)}
    return {name: tensor.view(1, -1) for name, tensor in rows.items()} | more


def fitting(batch: F.Batch) -> list[int]:
    """The lengths of the batch's first chats, as many as take no more room than it does when they are padded."""
    lengths = [end - start for start, end in batch.context.spans]
    while len(lengths) * max(lengths) > batch.tokens.numel():
        lengths.pop()
    return lengths


def padded(batch: F.Batch) -> Inputs:
    """Padding goes on the right, which needs no mask."""
    tokens, labels = (F.unpack(batch, values)[: len(fitting(batch))] for values in (batch.tokens, batch.labels))
    return {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}


def time_steps(name: str, model: Any, steps: list[Inputs], tokens: list[int], passes: int = 1) -> None:
    """The last of `passes` over `steps` counts, so that compiling for a new shape does not."""
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trainable, lr=1e-5, fused=True), []
    for inputs in steps * passes:
        if len(seconds) == 2:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        began = time.perf_counter()
        loss = model(**inputs, use_cache=False, chunk_mem_const=LOSS_CHUNK_SETTING).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    report_steps(name, seconds[-len(steps) :], tokens, first_step_s=seconds[0], loss=loss.item())


def on_device(batches: list[F.Batch], warm: bool) -> list[F.Batch]:
    batches = [batch.to("cuda") for batch in batches]
    if not warm:
        return batches
    batches = [F.Batch(batch.tokens % WARM_VOCABULARY, batch.targets, batch.context) for batch in batches]
    return [batch.with_labels(batch.tokens) for batch in batches]


def workload(name: str, warm: bool, float8: bool = False) -> None:
    chosen = WORKLOADS[name]
    model, batches = build(chosen.config, chosen.lora_rank, warm, float8), on_device(random_batches(chosen.rows), warm)
    steps, tokens = [whole_rows(batch) for batch in batches], [batch.tokens.numel() for batch in batches]
    time_steps(name + " torchao" * float8, model, steps, tokens)


def default_step(preset: str, lora_rank: int, warm: bool) -> None:
    model, batches = build(models.preset(preset), lora_rank, warm), on_device(random_batches(1, DEFAULT_LENGTH), warm)
    time_steps(f"default {preset}", model, [whole_rows(batch) for batch in batches], [DEFAULT_LENGTH] * len(batches))


def chats(file: Path, pack: bool, warm: bool) -> None:
    chosen = WORKLOADS["lora-4b"]
    model, batches = build(chosen.config, chosen.lora_rank, warm), on_device(chat_batches(file, chosen.rows), warm)
    if pack:
        transformers.AttentionInterface.register("packed", packed_attention)
        model.config._attn_implementation = "packed"
    steps = [packed(batch) if pack else padded(batch) for batch in batches]
    tokens = [len(batch.context.real) if pack else sum(fitting(batch)) for batch in batches]
    time_steps(f"lora-4b chats {'packed' if pack else 'padded'}", model, steps, tokens, passes=2)


def image_attention(module: Any, q: Any, k: Any, v: Any, **more: Any) -> tuple[torch.Tensor, None]:
    """Images of one size in one call of torch's fastest kernel. transformers would loop, and wait in every layer."""
    by_image = (x[0].unflatten(1, (len(more["cu_seq_lens_q"]) - 1, -1)).transpose(0, 1) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return scaled_dot_product_attention(*by_image).transpose(1, 2), None


class WithTower(torch.nn.Module):
    """A text model behind transformers' frozen vision tower. Positions come with the batch, as from a collator."""

    def __init__(self, text: Any, config: models.Config, device: str = "cuda") -> None:
        super().__init__()
        sizes = config.encoders["vision"]
        settings = transformers.Qwen3_5VisionConfig(
            depth=sizes.layers, hidden_size=sizes.hidden_size, num_heads=sizes.heads, intermediate_size=sizes.mlp_size,
            out_hidden_size=config.hidden_size,
        )  # fmt: skip
        with torch.device(device):
            self.tower = transformers.AutoModel.from_config(settings, dtype=torch.bfloat16).requires_grad_(False)
        transformers.AttentionInterface.register("flash_images", image_attention)
        self.tower.config._attn_implementation = "flash_images"
        conv = self.tower.patch_embed.proj  # as a matmul, since Conv3d is slow in bfloat16
        self.tower.patch_embed.forward = lambda patches: linear(patches, conv.weight.flatten(1), conv.bias)
        self.text = text

    def forward(self, input_ids: Any, pixel_values: Any, image_grid_thw: Any, places: Any, **more: Any) -> Any:
        with torch.no_grad():
            x = self.text.get_input_embeddings()(input_ids)
            x[0].index_copy_(0, places, self.tower(pixel_values, grid_thw=image_grid_thw).pooler_output)
        return self.text(inputs_embeds=x, **more)


def with_images(batch: F.Batch, text: F.Batch) -> Inputs:
    """`text`, which is `batch` on the device, with the patches that transformers' processor makes of its images."""
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    processor = transformers.Qwen2VLImageProcessorPil(
        size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    images = processor(images=[item.values[0].numpy() for item in batch.media], return_tensors="pt")
    media = {"pixel_values": images.pixel_values.bfloat16(), "image_grid_thw": images.image_grid_thw}
    media |= {"places": places_of(batch.media), "position_ids": batch.context.rotary_positions.long().view(3, 1, -1)}
    return packed(text) | {name: tensor.to(text.tokens.device) for name, tensor in media.items()}


def images(warm: bool) -> None:
    """Packed, like the chats. The images are decoded and on the GPU before the clock starts."""
    config, chosen = models.preset("qwen3.5-4b", encoders=True), WORKLOADS["lora-4b"]
    with image_batches(config, chosen.rows) as stream:
        batches = list(islice(stream, WARM_STEPS + TIMED_STEPS))
    model = build(chosen.config, chosen.lora_rank, warm)
    transformers.AttentionInterface.register("packed", packed_attention)
    model.config._attn_implementation = "packed"
    steps = [with_images(*pair) for pair in zip(batches, on_device(batches, warm), strict=True)]
    tokens = [len(batch.context.real) for batch in batches]
    time_steps("lora-4b image chats", WithTower(model, config), steps, tokens, passes=2)


def between_projections(inputs: Inputs, norm: Any, bounds: torch.Tensor, repeat: bool) -> torch.Tensor:
    """The calls of transformers' layer. It repeats q and k for each value head, which these kernels do not need."""
    mixed, _ = causal_conv1d(inputs["qkv"], inputs["conv"], activation="silu", cu_seqlens=bounds)
    q, k, v = (x.unflatten(-1, (-1, 128)) for x in mixed.split([2048, 2048, 4096], -1))
    if repeat:
        q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
    beta, g = inputs["b"].sigmoid(), -inputs["a_log"].exp() * softplus(inputs["a"].float() + inputs["dt_bias"])
    out, _ = chunk_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)
    return norm(out.reshape(-1, 128), inputs["z"].view(-1, 128))


def mixer(documents: int, repeat: bool) -> None:
    inputs, norm = mixer_inputs(MIXER_TOKENS), FusedRMSNormGated(128).cuda()
    apart = (*inputs.pop("qkvz").split([8192, 4096], -1), *inputs.pop("gates").chunk(2, -1))
    inputs |= {name: x.detach().clone().requires_grad_() for name, x in zip(("qkv", "z", "b", "a"), apart, strict=True)}
    inputs["norm"] = norm.weight
    bounds = torch.arange(0, MIXER_TOKENS + 1, MIXER_TOKENS // documents, dtype=torch.int32, device="cuda")
    times = time_both_ways(partial(between_projections, inputs, norm, bounds, repeat), list(inputs.values()))
    report(f"mixer {documents}x{MIXER_TOKENS // documents}" + ("" if repeat else " without the repeat"), **times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="a workload, images, torchao, default-PRESET, padded, packed, mixer-N or grouped-N"
    )
    parser.add_argument("--chats", type=Path, help="the output of `deltafold data FILE --json`")
    parser.add_argument("--warm", action="store_true", help="only fill the compile caches")
    args = parser.parse_args()
    parts = {name: partial(workload, name, args.warm) for name in WORKLOADS}
    parts |= {
        f"default-{name}": partial(default_step, name, rank, args.warm) for name, rank in DEFAULT_LORA_RANKS.items()
    }
    parts |= {f"mixer-{count}": partial(mixer, count, True) for count in MIXER_DOCUMENTS}
    parts |= {f"grouped-{count}": partial(mixer, count, False) for count in MIXER_DOCUMENTS}
    parts["images"] = partial(images, args.warm)
    parts["torchao"] = partial(workload, "lora-4b", args.warm, float8=True)
    if args.chats:
        parts |= {name: partial(chats, args.chats, name == "packed", args.warm) for name in ("padded", "packed")}
    with contextlib.redirect_stdout(io.StringIO() if args.warm else sys.stdout):
        return run_each(parts, args.parts or parts)  # type: ignore[arg-type]


if __name__ == "__main__":
    sys.exit(main())
