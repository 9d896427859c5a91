"""Small data files, and what a dataset made from them teaches."""

import json

from deltafold.runtime.data import prepare
from deltafold.runtime.text import Tokenizer

BYTES = Tokenizer.byte_level()


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def jsonl(folder, records, name="data.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def lessons(path, tokenizer=BYTES, length=1024, **options):
    """Each record's whole text and its supervised text."""
    values = (record.value for record in prepare(path, tokenizer, length=length, **options).records())
    return [(tokenizer.decode(tokens), tokenizer.decode(labels[labels >= 0])) for tokens, labels in values]
