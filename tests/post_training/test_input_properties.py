"""Seeded fuzzing: pairs, prompts, the names of rewards and their results are used, or give an InputError."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest

from deltafold.functional.batches.batch import IGNORE
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.objectives.pairs import read_pairs
from deltafold.runtime.objectives.prompts import Task, read_tasks
from deltafold.runtime.objectives.rewards import Completion, Rewards, reward_named
from support.damage import assert_read_or_refused, damaged, mutants
from support.data_files import assistant, call, user
from support.media import write_image, write_records

PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"chosen": "Q: A", "rejected": "Q: B"},
    {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant(None, tool_calls=[call("f", "{}")])]},
    {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B", reasoning="R")]},
    {"instruction": "Q", "input": "I", "system": "S", "history": [["q", "a"]], "chosen": "A", "rejected": "B"},
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    {"messages": [user("<image>Q"), assistant("A")], "rejected_response": "B", "images": ["a.png"]},
    {"messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
    {
        "prompt": '[{"role": "user", "content": "Q"}]',
        "chosen": '[{"role": "assistant", "content": "A"}]',
        "rejected": "B",
    },
]
PROMPTS = [
    {"prompt": "Q", "solution": "12"},
    {"prompt": [user("Q")], "data_source": "sums", "reward_model": {"ground_truth": "12"}, "extra_info": {"n": 1}},
    {"messages": [user("<image>Q"), assistant("A")], "images": ["a.png"], "tools": [{"name": "f"}]},
    {"instruction": "Q", "input": "I", "system": "S", "history": [["q", "a"]], "output": "A"},
    {"prompt": [user([{"type": "text", "text": "Q"}])], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [user("Q"), assistant(None, tool_calls=[call("f", "{}")]), {"role": "tool", "content": "7"}]},
    {"input_ids": [1, 2, 3]},
    {"text": "Q"},
]
VALUES = ["[{}]", "[{}, 1, {}]", "\udff0", "<|image_pad|>", "Q" * 300, [267]]


@pytest.fixture
def model():
    write_image("a.png", 8, 8)
    source = describe("tiny-multimodal")
    return source.with_encoders(["vision"])


def test_pairs_with_wrong_values(model):
    def read(record):
        pairs = read_pairs(write_records(Path("pairs.jsonl"), record), model, 256)
        assert pairs.fingerprint
        for chosen, rejected in (pair.sides for pair in pairs.values):
            assert not np.array_equal(chosen.tokens, rejected.tokens)
            assert all((side.labels[1:] != IGNORE).any() and len(side.tokens) <= 256 for side in (chosen, rejected))
            start = min(np.argmax(side.labels != IGNORE) for side in (chosen, rejected))
            assert start and np.array_equal(chosen.tokens[:start], rejected.tokens[:start])

    assert_read_or_refused(read, mutants(PAIRS, VALUES, ["input_ids", "text", "label", "completion", "tools"]))


def test_prompts_with_wrong_values_and_the_rewards_that_read_them(model):
    rewards = Rewards([lambda completions, **_: [1] * len(completions), lambda solution_str, **_: 1])

    def read(record):
        tasks = read_tasks(write_records(Path("prompts.jsonl"), record), model, 256, 8)
        assert tasks.fingerprint
        for task in tasks.values:
            assert 0 < len(task.ids) <= 248 and isinstance(task.prompt, str | list)
            rewards.check_columns(task)
            assert list(rewards.judge([Completion(task, "A", [65])], 1, 0, 1).scores.values()) == [[1], [1]]

    assert_read_or_refused(read, mutants(PROMPTS, VALUES, ["completions", "prompts", "trainer_state", "self"]))


def test_the_name_of_a_reward(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("fuzzed_rewards.py").write_text("import math\nlimit = 3\ndef judge(completions): return [1]\nbuilt_in = max")
    splinters = ["", ":", ".", "/", " ", "_", "é", ".py", "\n", "a" * 300, ":limit", ":math", ":built_in"]
    names = [*damaged("fuzzed_rewards.py:judge", splinters), *damaged("fuzzed_rewards:judge", splinters)]
    task = Task(0, "line 1", [1], [], "Q", {})
    try:
        names += ["fuzzed_rewards.py:built_in", "fuzzed_rewards.py:limit"]
        assert_read_or_refused(lambda name: Rewards([reward_named(name)]).check_columns(task), names)
    finally:
        del sys.modules["fuzzed_rewards"]


@pytest.mark.parametrize("is_verl", [False, True])
def test_what_a_reward_returns(is_verl):
    completions = [Completion(Task(0, "line 1", [1], [], "Q", {}), "A", [65])] * 2

    def read(returned):
        reward = (lambda solution_str: returned) if is_verl else (lambda completions: returned)
        judgement = Rewards([reward]).judge(completions, 2, 0, 1)
        (scores,) = judgement.scores.values()
        assert len(scores) == 2 and all(score is None or math.isfinite(score) for score in scores)

    values = [1e39, 10**400, 1j, b"1", np.ones(2), np.ones((2, 1)), np.float32(1), np.array(1)]
    assert_read_or_refused(read, mutants([[0.5, 1], {"score": 1.0, "right": True}], values))
