import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel, runtime
from support.decoding_models import finish
from support.media import END, document, noise, packed, small_multimodal, wave, write_image, write_records, write_video
from support.ranks import on_ranks
from support.runs import command

CKPT = small_multimodal()
CONFIG, VISION = CKPT.config, CKPT.config.vision
PROMPTS = [
    document(3, VISION.image(noise(160, 224)), 4),
    document(9),
    document(VISION.video(noise(3, 96, 64)), 2, CONFIG.time_series.series(wave(70), 10), 1),
]


def assert_follows_the_training_forward(request, items):
    batch = packed([(request.prompt + request.tokens[:-1], items)])
    logits = models.logits(CONFIG, CKPT.params, batch)[0, len(request.prompt) - 1 :]
    assert (
        logits.index_fill(1, torch.tensor(CONFIG.placeholder_tokens), -torch.inf).argmax(1).tolist() == request.tokens
    )


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("prefill_tokens", [7, 4096])
def test_requests_that_join_keep_their_own_positions_whatever_cuts_their_prefill(drafts, prefill_tokens):
    engine, requests = runtime.Engine(CKPT, drafts=drafts, prefill_tokens=prefill_tokens, max_batch=2), []
    for ids, items in PROMPTS * 2:  # the later ones take slots that had other offsets
        requests.append(engine.submit(ids, 10, media=items, stop_tokens=[]))
        engine.step(), engine.step()
    finish(engine)
    for request, (_, items) in zip(requests, PROMPTS * 2, strict=True):
        assert_follows_the_training_forward(request, items)


def test_the_pure_prefill_and_decode_take_media():
    cache = models.init_cache(CONFIG, CKPT.params, len(PROMPTS), 128)
    first, cache = models.prefill(CONFIG, CKPT.params, cache, [p[0] for p in PROMPTS], media=[p[1] for p in PROMPTS])
    second, _ = models.decode(CONFIG, CKPT.params, cache, torch.full((len(PROMPTS), 1), 5))
    batch = packed([([*ids, 5], items) for ids, items in PROMPTS])
    expected = torch.stack([logits[-2:] for logits in F.unpack(batch, models.logits(CONFIG, CKPT.params, batch))])
    torch.testing.assert_close(torch.stack([first, second.view_as(first)], 1), expected, rtol=0, atol=1e-4)


def test_a_prefix_is_reused_only_for_the_same_image_in_the_same_shape():
    pixels, engine, cached = noise(256, 320), runtime.Engine(CKPT, drafts=1), []
    for values in pixels, noise(256, 320, seed=1), pixels.reshape(320, 256, 3), pixels:
        ids, items = document(5, VISION.image(values), 60)
        request = engine.submit(ids, 6, media=items, stop_tokens=[])
        finish(engine)
        assert_follows_the_training_forward(request, items)
        cached.append(request.cached_tokens)
    assert cached[:3] == [0, 0, 0] and cached[3] > ids.index(END)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("temperature", [0, 1])
def test_placeholders_are_never_sampled(drafts, temperature):
    table = CKPT.params["embed"]["weight"].clone()
    table[list(CONFIG.placeholder_tokens)] = 50 * torch.stack([table[0], -table[0], table[1]])  # one always leads
    ckpt = runtime.Checkpoint(CONFIG, CKPT.params | {"embed": {"weight": table}}, CKPT.tokenizer)
    (ids, items), engine = PROMPTS[0], runtime.Engine(ckpt, drafts=drafts)
    assert models.logits(CONFIG, ckpt.params, packed(PROMPTS[:1]))[0, -1].argmax() in CONFIG.placeholder_tokens
    request = engine.submit(ids, 20, media=items, stop_tokens=[], temperature=temperature)
    finish(engine)
    assert len(request.tokens) == 20 and not set(request.tokens) & set(CONFIG.placeholder_tokens)


def test_media_that_do_not_fit_their_prompt_are_refused():
    (ids, items), engine = PROMPTS[0], runtime.Engine(CKPT)
    with pytest.raises(F.InputError, match="holds the placeholder 267 5 times, but its media need 35"):
        engine.submit(ids[:10], media=items)
    with pytest.raises(F.InputError, match="must be a list"):
        engine.submit(ids, media=items[0])
    assert not engine.busy


def test_a_mask_that_allows_only_a_placeholder_fails_its_request():
    engine = runtime.Engine(CKPT)
    request = engine.submit([1], mask=lambda _: np.arange(CONFIG.vocab_size) == VISION.image_token)
    finish(engine)
    assert (request.tokens, "allows no token" in str(request.error)) == ([], True)


def test_generate_and_chat_take_files(dense, capsys, monkeypatch):
    np.save("a.npy", wave(30))
    files = {"image": write_image("a.png"), "video": write_video("a.mp4"), "time_series": "a.npy"}
    parts = [*({"type": kind, kind: path} for kind, path in files.items()), {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    (expected,) = runtime.generate(runtime.load(dense), [messages], 8)
    assert set(CONFIG.placeholder_tokens) < set(expected.prompt)
    flags = "--image", "a.png", "--video", "a.mp4", "--time-series", "a.npy"
    common = "--model", dense, "--max-new-tokens", 8, "--dtype", "float32"
    write_records(Path("prompts.jsonl"), {"messages": messages})
    for asked in ("--prompt", "What?", *flags), ("--prompts", "prompts.jsonl"):
        status, out, error = command(capsys, "generate", *common, *asked, "--json")
        assert status == 0 and json.loads(out)["text"] == expected.text, error
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"/video a.mp4\n/series a.npy\nWhat?\nAnd?\n")))
    status, out, error = command(capsys, "chat", *common, *flags[:2])
    assert status == 0 and out.startswith(command(capsys, "generate", *common, "--prompt", "What?", *flags)[1]), error
    status, _, error = command(capsys, "generate", *common, "--prompt", "What?", "--image", "no.png")
    assert status == 2 and "'no.png' is missing" in error


@on_ranks(2)
def test_tensor_parallel_decoding_equals_one_process():
    with parallel.mesh("tp=2") as mesh:
        plan = parallel.plan(mesh, models.spec(CONFIG))
        params, run = plan.local(parallel.shard(plan, CKPT.params))
        engine = runtime.Engine(runtime.Checkpoint(CONFIG, params, CKPT.tokenizer), drafts=1, run=run)
        requests = [engine.submit(ids, 6, media=items, stop_tokens=[]) for ids, items in PROMPTS]
        finish(engine)
    for request, (_, items) in zip(requests, PROMPTS, strict=True):
        assert_follows_the_training_forward(request, items)
