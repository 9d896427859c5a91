"""The presets' tokenizer, as the files of a Hugging Face folder: ids 0 to 255 are bytes, and chat tokens follow."""

import json
from importlib import resources

import tokenizers

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
# As in Qwen's tokenizers, these are single tokens but not special: messages may hold them, and decoding shows them.
MARKUP_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
MEDIA_TOKENS = (  # of a preset with encoders
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<|ts|>", "<|/ts|>", "<TS_CONTEXT>"),
)


def byte_level_files(media: bool = False) -> dict[str, bytes]:
    # The byte-level alphabet spells printable Latin-1 bytes as themselves, and the rest from U+0100 on, in order.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(CONTROL_TOKENS))
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in MARKUP_TOKENS])
    backend.add_special_tokens(list(MEDIA_TOKENS) if media else [])
    templates = ["byte_level_media.jinja", "byte_level.jinja"] if media else ["byte_level.jinja"]
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
    }
    return {
        "tokenizer.json": backend.to_str(pretty=True).encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
        "chat_template.jinja": b"".join((resources.files(__package__) / name).read_bytes() for name in templates),
    }


def drop_word_cache(backend: tokenizers.Tokenizer) -> None:
    """This tokenizer splits no text into words, so BPE's cache of 10,000 words would hold whole messages."""
    backend.model = tokenizers.models.BPE(backend.get_vocab(with_added_tokens=False), [], cache_capacity=0)
