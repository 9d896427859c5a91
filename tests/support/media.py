"""Small models with encoders, and media to show them. Pillow and PyAV are imported only where they are used."""

import dataclasses
import json

import numpy as np
import torch

from deltafold import functional as F
from deltafold import models, runtime
from support.decoding_models import perturbed
from support.oracles import DENSE, EXPERTS, SIZES

START, END, IMAGE, VIDEO, SERIES = 265, 266, 267, 268, 271  # in the byte-level tokenizer


def noise(*shape, seed=0):
    """Bytes [*shape, 3]."""
    return np.random.default_rng([seed, *shape]).integers(256, size=(*shape, 3), dtype=np.uint8)


def wave(steps, channels=1, seed=0):
    return np.random.default_rng([seed, steps]).normal(size=(steps, channels)).cumsum(0)


def document(*parts):
    """The ids and items of some parts. A number is so many tokens of text, and a stamp comes before each slice."""
    ids = []
    for part in parts:
        if isinstance(part, int):
            ids += np.random.default_rng([part, len(ids)]).integers(256, size=part).tolist()
        else:
            slices = part.grid[0] if part.token == VIDEO else 1
            ids += [60, START, *[part.token] * (part.token_count // slices), END] * slices
    return ids, [part for part in parts if not isinstance(part, int)]


def packed(documents, length=None):
    return F.pack([ids for ids, _ in documents], length, media=[items for _, items in documents])


def small_multimodal(preset="tiny", **changes):
    """One block of each kind and both encoders, with weights that hide no fault."""
    sizes = {"hidden_size": 32, "heads": 2, "kv_heads": 2, "head_dim": 16, "rotary_dim": 12, "rope_theta": 100.0}
    sizes |= {"delta_key_heads": 2, "delta_value_heads": 2, "delta_key_dim": 16, "delta_value_dim": 16}
    sizes |= {"mlp_size": 32} if preset == "tiny" else {"experts": 4, "expert_size": 16, "shared_expert_size": 16}
    config = models.preset(preset, encoders=True, **sizes)
    narrow = {"hidden_size": 16, "heads": 2, "mlp_size": 24}
    encoders = {name: dataclasses.replace(encoder, **narrow) for name, encoder in config.encoders.items()}
    config = dataclasses.replace(config, blocks=config.blocks[-2:], **encoders | changes)
    return runtime.Checkpoint(config, perturbed(models.init(config)), runtime.Tokenizer.byte_level(media=True))


def random_vision_qwen(folder, moe=False, **rope):
    """A float32 model of transformers, saved in `folder`. `rope` adds to its `rope_parameters`."""
    import transformers

    family = "Qwen3_5Moe" if moe else "Qwen3_5"
    rope = {**SIZES["rope_parameters"], "partial_rotary_factor": 0.75, "mrope_section": [2, 2, 2], **rope}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "num_position_embeddings": 25}
    config = getattr(transformers, f"{family}Config")(
        text_config={**SIZES, **(EXPERTS if moe else DENSE), "rope_parameters": rope, "max_position_embeddings": 256},
        vision_config={**vision, "out_hidden_size": SIZES["hidden_size"]},
        image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
        for name, weight in model.named_parameters():
            spread = 0.3 if weight.ndim == 1 or "conv1d" in name else 0.02 if "patch_embed" in name else 0.1
            weight += spread * torch.randn_like(weight) - 5 * name.endswith("A_log")
    model.save_pretrained(folder)
    return model.eval()


def oracle_inputs(ids, items):
    """What transformers' models take for one document, with patches that its own video processor has cut."""
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

    tokens = torch.tensor([ids])
    inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE) + 2 * (tokens == VIDEO)}
    for token, values, grid in (IMAGE, "pixel_values", "image"), (VIDEO, "pixel_values_videos", "video"):
        clips = [item.values.movedim(-1, 1)[None] / 127.5 - 1 for item in items if item.token == token]
        if cut := [Qwen3VLVideoProcessor.patchify(None, clip, 16, 2, 2) for clip in clips]:
            inputs[values] = torch.cat([patches[0] for patches, *_ in cut])
            inputs[f"{grid}_grid_thw"] = torch.tensor([sizes for _, *sizes in cut])
    return inputs


def write_image(path, height=40, width=70, seed=0, **options):
    from PIL import Image

    Image.fromarray(noise(height, width, seed=seed)).save(path, **options)
    return path


def write_video(path, frames=6, rate=2, height=32, width=64, codec="mpeg4", **options):
    """Frame i is grey, at the level 3 i."""
    import av

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, width=width, height=height, pix_fmt="yuv420p")
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((height, width, 3), 3 * index, np.uint8), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def chat(question, answer="Yes.", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
