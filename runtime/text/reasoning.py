"""The tags around a model's reasoning, and how a prompt leaves it."""

from collections.abc import Sequence

from .tokenizer import Tokenizer, template_mentions

THINK_START, THINK_END = "<think>", "</think>"


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the answer starts inside the reasoning, as under Qwen3.5's template."""
    return _ending(tokenizer, prompt).endswith(THINK_START)


def allows_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the template has a switch for reasoning, and has not closed it. Qwen3's leaves the model to open it."""
    return template_mentions(tokenizer, "enable_thinking") and not _ending(tokenizer, prompt).endswith(THINK_END)


def _ending(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    return tokenizer.decode(prompt[-16:]).rstrip()
