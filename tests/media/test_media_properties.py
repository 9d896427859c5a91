"""Seeded fuzzing: a file, a record or a processor's settings give the tokens that were promised, or an InputError."""

import json
import wave as wav
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deltafold import models, runtime
from deltafold.runtime.data import read_records
from deltafold.runtime.data.documents import Encoder
from deltafold.runtime.data.prompts import prompt_in
from deltafold.runtime.data.shapes import Shapes
from deltafold.runtime.media import Processor
from deltafold.runtime.media.preprocessing import FILES, write_preprocessing
from deltafold.runtime.media.sources import data_url
from deltafold.runtime.text.attachments import IMAGE, SERIES, VIDEO, Attachment
from support.damage import ROUNDS, assert_read_or_refused, damaged, mutants
from support.media import chat, noise, wave, write_image, write_records, write_video

PROCESSOR = Processor(models.preset("tiny-multimodal").encoders)
SMALL = PROCESSOR.changed(max_pixels=4096)
TOKENIZER = runtime.Tokenizer.byte_level(media=True)
SPLINTERS = [
    b"",
    b"\0",
    b"\1",
    b"\x7f",
    b"\xff",
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"-",
    b"9",
    b"e99",
    b",",
    b"\n",
    b'"',
]


def check(item, processor=SMALL):
    media = processor.decode(item)
    assert media.token_count == item.token_count > 0 and media.values.float().isfinite().all()


def write_sound(path):
    with wav.open(str(path), "wb") as sound:
        sound.setparams((2, 2, 10, 0, "NONE", ""))
        sound.writeframes((wave(30, 2) * 100).astype("<i2").tobytes())


def write_turned(path):
    image = Image.fromarray(noise(5, 7))
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(path, exif=exif)


WRITERS = {
    **{f"a.{suffix}": (IMAGE, write_turned) for suffix in ("png", "jpg", "webp", "tiff", "gif", "bmp", "ppm")},
    "deep.png": (IMAGE, lambda path: Image.fromarray(noise(5, 7)[..., 0].astype(np.uint16) * 257).save(path)),
    **{f"a.{suffix}": (VIDEO, write_video) for suffix in ("mp4", "mkv", "avi")},
    "a.npy": (SERIES, lambda path: np.save(path, wave(9, 2))),
    "a.csv": (SERIES, lambda path: np.savetxt(path, wave(9, 2), "%.2f", ",")),
    "a.wav": (SERIES, write_sound),
}


@pytest.mark.filterwarnings("ignore")  # Pillow's and numpy's, about the damage
@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files(name):
    (kind, write), path = WRITERS[name], Path(name)
    write(path)

    def read(content):
        path.write_bytes(content)
        check(SMALL.measure(Attachment(kind, path), lambda event: None))

    whole = path.read_bytes()
    assert_read_or_refused(read, [whole, b"", *damaged(whole, SPLINTERS, rounds=ROUNDS // 10)])


def test_records_with_wrong_values():
    write_image("a.png", 8, 8), write_video("a.mp4"), np.save("a.npy", wave(60))
    url = data_url(Path("a.png").read_bytes())
    records = [
        chat("<image><video>", images=["a.png"], videos=[["a.png", "a.png"]]),
        chat([{"type": "image"}, {"type": "text", "text": "What?"}], image={"bytes": None, "path": "a.png"}),
        chat(
            [
                {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
                {"type": "text", "text": "<IMG_CONTEXT>"},
            ]
        ),
        chat([{"type": "video", "video": "a.mp4", "fps": 2}, {"type": "video", "video": ["a.png"] * 3, "fps": 1}]),
        chat([{"type": "time_series", "data": "a.npy", "sampling_rate": 10}]),
        chat([{"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}]),
        {"prompt": "<time_series>", "completion": "Up.", "time_series": [1, 2, 3, 4, 5, 6]},
        {"conversations": [{"from": "human", "value": "<video>"}, {"from": "gpt", "value": "A."}], "video": "a.mp4"},
    ]

    def read(record):
        encoder = Encoder(TOKENIZER, Shapes({}), 512, None, SMALL)
        for document in encoder.documents(read_records(write_records(Path("data.jsonl"), record))):
            for item in document.media:
                check(item)
            placeholders = np.isin(document.tokens, models.preset("tiny-multimodal").placeholder_tokens)
            assert not document.media or placeholders.sum() == sum(item.token_count for item in document.media)

    values = ["\udff0", "<|image_pad|>", "a\0", "a" * 5000, "data:", "file:///", "~nobody-here", ".", 1e-320, 1e308]
    assert_read_or_refused(read, mutants(records, values))
    assert_read_or_refused(lambda record: prompt_in(record, Path()).encode(TOKENIZER, SMALL), mutants(records, values))


def test_a_processors_files_with_wrong_values():
    write_image("a.png"), write_video("a.mp4")
    write_preprocessing(SMALL.preprocessing, (), Path())
    stored = {name: json.loads(Path(name).read_text()) for name in FILES[:2]}
    for settings in stored.values():
        settings["size"] = {"shortest_edge": 1024, "longest_edge": 8192}

    def read(files):
        for name in FILES:
            Path(name).write_text(json.dumps(files.get(name, {}) if isinstance(files, dict) else files))
        processor = Processor(PROCESSOR.encoders, folders=[Path()], max_pixels=4096)
        for kind, name in (IMAGE, "a.png"), (VIDEO, "a.mp4"):
            check(processor.measure(Attachment(kind, name)), processor)

    keys = [*FILES, "min_pixels", "max_pixels", "image_processor", "video_processor", "resample"]
    assert_read_or_refused(read, mutants([stored], [1, 1e-320, 1e308], keys, ROUNDS // 4))
