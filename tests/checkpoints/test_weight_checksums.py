import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from deltafold import functional as F
from deltafold.runtime.checkpoint import weight_checksums
from deltafold.runtime.checkpoint.weight_files import ShardReader, header, write_file
from support.runs import assert_identical


def read_all(path):
    reader = ShardReader()
    return {name: reader.read(stored).clone() for name, stored in sorted(header(path).items())}


@pytest.fixture
def tensors():
    return {
        "a": torch.randn(3, 2).bfloat16(),
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 4),
        'é "b"': torch.tensor([True, False]),
    }


def test_no_changed_byte_changes_what_is_read(tmp_path, tensors):
    path = tmp_path / "weights.safetensors"
    write_file(path, tensors)
    assert_identical(dict(sorted(load_file(path).items())), tensors)
    sound = path.read_bytes()
    for position, byte in enumerate(sound):
        path.write_bytes(sound[:position] + bytes([byte ^ 1]) + sound[position + 1 :])
        try:
            assert_identical(read_all(path), tensors)
        except F.InputError as error:
            assert path.name in str(error)
    write_file(path, tensors)
    assert path.read_bytes() == sound


def test_weights_that_are_edited_and_saved_with_their_old_metadata_load(tmp_path, tensors):
    write_file(tmp_path / "ours", tensors)
    metadata = safe_open(tmp_path / "ours", "pt").metadata()
    assert metadata["format"] == "pt"
    edited = tensors | {"a": tensors["a"] + 1}
    save_file(edited, tmp_path / "edited", metadata)
    assert_identical(read_all(tmp_path / "edited"), edited)


def test_reading_rows_checks_the_pieces_that_hold_them_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_checksums, "PIECE_BYTES", 32)
    path = tmp_path / "weights"
    write_file(path, {"w": torch.ones(40, 3)})
    sound = path.read_bytes()
    position = len(sound) - 480 + 100  # in row 8, and in the piece of bytes 96 to 128, which rows 8 to 10 meet
    path.write_bytes(sound[:position] + b"\x01" + sound[position + 1 :])
    stored = header(path)["w"]
    for rows in slice(0, 8), slice(11, 40):
        assert ShardReader().read(stored, (rows,)).eq(1).all()
    for rows in slice(7, 9), slice(10, 11), slice(None):
        with pytest.raises(F.InputError, match="weights is damaged: the checksum does not match for 'w'"):
            ShardReader().read(stored, (rows,))
