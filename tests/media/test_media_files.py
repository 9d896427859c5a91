"""From files and records to pixels and tokens."""

import base64
import dataclasses
import json
import shutil
import wave as wav
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.data import prepare
from deltafold.runtime.media import Processor, images, series, video
from deltafold.runtime.text.attachments import Attachment
from support.media import END, IMAGE, START, chat, noise, oracle_inputs, wave, write_image, write_records, write_video
from support.model_folders import edit_settings
from support.runs import command

PROCESSOR = Processor(models.preset("tiny-multimodal").encoders)
SMALL = PROCESSOR.changed(max_pixels=4096)
TOKENIZER = runtime.Tokenizer.byte_level(media=True)


def decoded(kind, source, processor=PROCESSOR):
    return processor.decode(processor.measure(Attachment(kind, source)))


def read(*records, processor=SMALL, length=512, file="data.jsonl"):
    path = write_records(Path(file), *records) if records else Path(file)
    return prepare([path], TOKENIZER, length=length, processor=processor)


def contents(dataset):
    (batch,) = dataset.in_order(len(dataset))
    return batch.tokens.tolist(), batch.labels.tolist(), [item.digest() for item in batch.media]


def text_of(dataset):
    return TOKENIZER.decode(next(dataset.records()).value[0])


@pytest.mark.parametrize("size", [(8, 8), (272, 400), (100, 37), (304, 336), (700, 901), (3, 590)], ids=str)
def test_pixels_equal_the_pillow_processors(size):
    theirs = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 65536, "longest_edge": 300_000}, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )(images=[Image.open(path := write_image("a.png", *size))], return_tensors="pt")
    ours = oracle_inputs([0], [decoded("image", path, PROCESSOR.changed(300_000))])
    assert ours["image_grid_thw"].tolist() == theirs.image_grid_thw.tolist()
    torch.testing.assert_close(ours["pixel_values"], theirs.pixel_values, rtol=0, atol=2e-7)  # a level is 8e-3


@pytest.mark.parametrize("clip", [(20, 1080, 1920), (5, 20, 50), (3, 36, 36), (767, 480, 640)], ids=str)
def test_a_clips_size_equals_transformers(clip):
    assert PROCESSOR.preprocessing.video_size(*clip) == smart_resize(*clip, 2, 32, 4096, 25165824)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_an_image_is_turned_as_its_exif_says(suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(f"a.{suffix}", 256, 288, exif=exif)
    assert np.array_equal(decoded("image", path).values[0], ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(
    "image, options, shown",
    [
        (Image.new("P", (9, 9), 0), {"transparency": 0}, [255, 255, 255]),
        (Image.new("RGBA", (9, 9), (255, 0, 0, 51)), {}, [255, 204, 204]),
        (Image.new("LA", (9, 9), (0, 0)), {}, [255, 255, 255]),
        (Image.new("I;16", (9, 9), 1000), {}, [4, 4, 4]),
        (Image.new("1", (9, 9), 1), {}, [255, 255, 255]),
    ],
    ids=["palette", "alpha", "grey-alpha", "16-bit", "1-bit"],
)
def test_an_image_is_what_a_viewer_shows(image, options, shown):
    image.save("a.png", **options)
    assert decoded("image", "a.png").values.flatten(0, 2).unique(dim=0).tolist() == [shown]


def test_each_video_has_its_own_frames_and_stamps_in_source_time():
    write_video("a.mp4", frames=75, rate=30), write_video("b.mp4", frames=50, rate=5)
    flat = SMALL.changed(video_prompt="flat")
    dataset = read(chat("<video><video>", videos=["a.mp4", "b.mp4"]), processor=flat)
    pads = "<|vision_start|><|video_pad|><|video_pad|><|vision_end|>"
    picked = np.linspace(0, 49, 20).round().reshape(10, 2)
    stamps = "".join(f"<{time:.1f} seconds>{pads}" for time in [0.3, 1.55, 74 / 30, *picked.mean(1) / 5])
    assert f"user\n{stamps}<|im_end|>" in text_of(dataset)
    first, second = next(dataset.in_order(1)).media
    for item, file, indices in (first, "a.mp4", [0, 18, 37, 56, 74]), (second, "b.mp4", picked.flatten().astype(int)):
        with av.open(file) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        assert np.array_equal(item.values, frames[indices])
    nested = text_of(read(chat("<video>", videos=["a.mp4"])))
    assert "user\n<|vision_start|><0.3 seconds>" in nested and f"{pads}<|vision_end|><|im_end|>" in nested


def part_forms(url):
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": "a.png"},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image_url", "image_url": {"url": Path("data/a.png").absolute().as_uri()}},
    ]
    return [chat([part, {"type": "text", "text": "What?", "image": None}]) for part in parts]


def test_every_form_of_record_with_an_image_is_the_same_document():
    Path("data").mkdir()
    content = write_image(Path("data/a.png")).read_bytes()
    url, question = "data:image/png;base64," + base64.b64encode(content).decode(), {"type": "text", "text": "What?"}
    xtuner = {"type": "image_url", "image_url": {"url": "a.png", "image_wh": [70, 40]}}
    forms = [
        chat("<image>What?", images=["a.png"]),
        chat("<image>What?", image=url),
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Yes."}],
            "image": "a.png",
        },
        {"instruction": "<image>What?", "output": "Yes.", "images": ["a.png"]},
        chat([{"type": "image"}, question], images=["a.png"]),
        chat([xtuner, {"type": "text", "text": "<IMG_CONTEXT>What?"}]),
        *part_forms(url),
    ]
    expected = contents(read(forms[0], file="data/a.jsonl"))
    (tokens,), (labels,), _ = expected
    start = tokens.index(START)
    assert tokens[start : start + 13] == [START, *[IMAGE] * 6, END, *b"What?"]
    assert (
        TOKENIZER.decode([label for label in labels if label >= 0]).endswith("Yes.<|im_end|>") and IMAGE not in labels
    )
    for form in forms:
        assert contents(read(form, file="data/a.jsonl")) == expected, form

    trl = chat([{"type": "image"}, question], [{"type": "text", "text": "Yes."}], image={"bytes": content, "path": "x"})
    pq.write_table(pa.Table.from_pylist([trl]), "a.parquet")
    assert contents(read(file="a.parquet")) == expected
    Path("data/a.csv").write_text("prompt,completion,image\n<image>What?,Yes.,a.png\n")
    assert contents(read(file="data/a.csv")) == expected
    given = [chat("<image>What?", images=[Image.open("data/a.png")])]
    (batch,) = runtime.batches(given, TOKENIZER, rows=1, length=512, epochs=1, processor=SMALL)
    assert [item.digest() for item in batch.media] == expected[2]


def test_every_form_of_video_and_of_series():
    write_video("a.mp4")
    frames = [write_image(f"{n}.png", seed=n) for n in range(3)]
    values = (wave(60, 2) * 100).round()
    np.save("a.npy", values), np.savetxt("a.csv", values, delimiter=",")
    np.savetxt("b.csv", values, delimiter=",", newline=",\n")
    with wav.open("a.wav", "wb") as sound:
        sound.setparams((2, 2, 10, 0, "NONE", ""))
        sound.writeframes(values.astype("<i2").tobytes())
    groups = {
        (3, 1, 2): [
            chat("<video>", videos=["a.mp4"]),
            chat([{"type": "video", "video": "a.mp4"}]),
            chat([{"type": "video_url", "video_url": {"url": "a.mp4"}}, {"type": "text", "text": "<VIDEO_CONTEXT>"}]),
        ],
        (2, 1, 2): [chat("<video>", videos=[frames]), chat("<video>", video=frames), chat([{"video": frames}])],
        (5, 1, 1): [
            *(
                chat([{"type": "time_series", "data": data, "sampling_rate": 10}])
                for data in ("a.npy", "a.csv", "b.csv")
            ),
            chat([{"type": "time_series", "data": values.tolist(), "sampling_rate": 10}]),
            chat([{"type": "time_series_url", "time_series_url": {"url": "a.npy", "sampling_rate": 10}}]),
            chat("<time_series>", time_series="a.wav"),
        ],
    }
    for grid, (first, *others) in groups.items():
        assert next(read(first).in_order(1)).media[0].grid == grid
        for form in others:
            assert contents(read(form)) == contents(read(first)), form


@pytest.mark.parametrize(
    "text",
    ['\ufeff"1.5",-2\r\n3,4\r\n,\r\n', "1,5;-2\n3;4", "1.5\t-2\r3\t4\r", "# a,b\n1.5, -2e0\n \n3,4\n\n"],
    ids=repr,
)
def test_a_series_table_as_spreadsheets_and_numpy_save_it(text):
    assert series.read_series(text.encode())[0].tolist() == [[1.5, -2], [3, 4]]


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return str(path)


def saved(name, values):
    np.save(name, values)
    return name


def written(name, content):
    Path(name).write_bytes(content)
    return name


BAD = {
    "is missing. A relative path starts from": lambda: chat("<image>", images=["no.png"]),
    "a.png is damaged": lambda: chat("<image>", images=[cut_short(write_image(Path("a.png")))]),
    "a.jpg is damaged": lambda: chat("<image>", images=[cut_short(write_image(Path("a.jpg")))]),
    "a.mp4 is damaged": lambda: chat("<video>", videos=[cut_short(write_video(Path("a.mp4")))]),
    "b.mp4 is damaged": lambda: chat(
        "<video>", videos=[cut_short(write_video(Path("b.mp4"), 60, movflags="faststart"))]
    ),
    "Git LFS pointer": lambda: chat("<image>", images=[written("a.png", b"version https://git-lfs.github.com/spec")]),
    "markers in the user's text is 2, .* is 1": lambda: chat("<image><image>", images=[write_image("a.png")]),
    "markers in the user's text is 0, .* is 1": lambda: chat("What?", images=[write_image("a.png")]),
    "without a file is 1, .* is 0": lambda: chat([{"type": "image"}]),
    "never fetches one.*data: URL": lambda: chat("<image>", images=["https://example.invalid/a.png"]),
    "is not valid": lambda: chat("<image>", images=["data:image/png;base64,*"]),
    "at most 200 times": lambda: chat("<image>", images=[write_image("a.png", 1, 201)]),
    "pixels.* limit of 134,217,728": lambda: chat("<image>", images=[written("a.ppm", b"P6 20000 20000 255 ")]),
    "1 of the 2 frames": lambda: chat("<video>", videos=[write_video("a.mp4", frames=1)]),
    "nan at step 3 of channel 1": lambda: chat("<time_series>", time_series=saved("a.npy", [1, 2, np.nan, 4, 5, 6])),
    "more than 4 steps, not 4": lambda: chat("<time_series>", time_series=[1, 2, 3, 4]),
    "pickles are never read": lambda: chat("<time_series>", time_series=saved("a.npy", np.array([{}] * 9))),
    "'#N/A', '3'. on line 2": lambda: chat("<time_series>", time_series=written("a.csv", b"1,2\n#N/A,3\n4,5\n")),
    "'3', ''. on line 2": lambda: chat("<time_series>", time_series=written("a.csv", b"1,2,\n3,,\n")),
    "no value on line 3": lambda: chat("<time_series>", time_series=written("a.csv", b"1\n2\n\n4\n")),
    "only the user's and tools'": lambda: chat("What?", [{"type": "image", "image": write_image("a.png")}]),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_record_is_named_before_training(words):
    with pytest.raises(F.InputError, match=rf"data\.jsonl\D+2\b.*{words}"):
        read(chat("Fine?"), BAD[words]())


def test_an_item_past_its_limit_is_refused_from_its_header(monkeypatch):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with pytest.raises(F.InputError, match=f"over the limit of {series.MAX_VALUES:,}"):
        decoded("time series", "a.npy")
    monkeypatch.setattr(video, "MAX_FRAMES", 5)
    with pytest.raises(F.InputError, match="more frames than the limit"):
        decoded("video", write_video("a.mp4", frames=6))


def test_the_length_limit_counts_an_images_tokens_and_never_cuts_one(caplog, monkeypatch):
    monkeypatch.setattr(images, "read_pixels", None)  # lengths come from headers
    record = chat("<image>", images=[write_image("a.png", 256, 320)])
    whole = read(record, processor=PROCESSOR).counts.tokens
    assert whole == read(chat("")).counts.tokens + 2 + 8 * 10
    assert [read(record, processor=PROCESSOR, length=n).counts.truncated for n in (whole, whole - 1)] == [0, 1]
    assert read(chat("Fine?"), record, processor=PROCESSOR, length=50).counts.skipped == 1
    assert "inside an image" in caplog.text and "data.jsonl" in caplog.text


def test_a_changed_file_is_read_anew_and_never_swapped_into_a_run():
    first = read(chat("<image>", images=[write_image("a.png")]))
    write_image("a.png", seed=1)
    assert read().fingerprint != first.fingerprint
    with pytest.raises(F.InputError, match=r"data\.jsonl.*a\.png has changed"):
        contents(first)


def test_the_data_command_shows_each_items_size_and_tokens(capsys):
    items = {"images": [write_image("a.png")], "videos": [write_video("a.mp4")], "time_series": list(range(24))}
    write_records(Path("a.jsonl"), chat("<image><video><time_series>", **items))
    status, out, error = command(capsys, "data", "a.jsonl", "--model", "tiny-multimodal")
    assert status == 0 and "70 x 40, shown at 352 x 224: 77 tokens" in out and "[77 tokens]" in out
    assert "6 of 6 frames: 6 tokens" in out and "24 steps of 1 channel: 3 tokens" in out
    assert "1 image and 1 video and 1 time series" in out + error
    out = command(capsys, "data", "a.jsonl", "--model", "tiny-multimodal", "--max-pixels", 2048, "--json")[1]
    assert [item["tokens"] for item in json.loads(out)["media"]] == [2, 6, 3]


def test_a_folders_files_decide_sizes_prompts_and_refusals(dense, caplog):
    folder = Path(shutil.copytree(dense, "model"))
    edit_settings(folder, "preprocessor_config.json", min_pixels=1024, max_pixels=2048, image_mean=[0, 0, 0])
    edit_settings(folder, "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization.InternS1Tokenizer", None]})
    edit_settings(folder, ts_forecaster_config={})
    processor = runtime.load(folder).processor
    assert "InternS1Tokenizer" in caplog.text and "SMILES" in caplog.text
    item = decoded("image", write_image("a.png", 32, 64), processor)
    torch.testing.assert_close(item.values[0], torch.tensor(noise(32, 64)) / 127.5)
    with pytest.raises(F.InputError, match="comes with a forecaster"):
        read(chat("<time_series>", time_series=list(range(24))), processor=processor)
    with pytest.raises(F.InputError, match="reads only text"):
        read(chat("<image>", images=["a.png"]), processor=dataclasses.replace(processor, encoders={}, refusals={}))


@pytest.mark.parametrize("name, form", [("qwen3.5-4b", "nested"), ("intern-s2-preview", "flat")])
def test_the_video_prompt_follows_the_model(name, form):
    assert runtime.checkpoint.describe(name).processor.preprocessing.video_prompt == form


def test_any_fps_beyond_the_clip_s_own_takes_every_frame():
    assert PROCESSOR.preprocessing.frame_indices(60, 10.0, 1e308) == list(range(60))
