"""The pairs, prompts and reward functions that users bring, and what they are told about wrong ones."""

import dataclasses
import functools
import json
import math
import shutil

import pytest

from deltafold import functional as F
from deltafold import runtime
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.data import GivenRecords
from deltafold.runtime.objectives.pairs import read_pairs
from deltafold.runtime.objectives.prompts import read_tasks
from support.data_files import assistant, jsonl, user
from support.post_training import PAIRS, PROMPTS, REWARDS, samples
from support.runs import assert_identical, command, leaves, logged, small_model

EARLIER = [user("Hi"), assistant("Hello")]
ASKED, GOOD, BAD = [*EARLIER, user("Sky?")], assistant("Blue"), assistant("Red")


def sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


SHAPES = {
    "TRL": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "TRL, no prompt": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "UltraFeedback": {
        "prompt": "Sky?",
        "messages": [*ASKED, GOOD],
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
    },
    "table cells": {"prompt": json.dumps(ASKED), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
    "Alpaca": {"instruction": "Sky?", "input": "", "history": [["Hi", "Hello"]], "chosen": "Blue", "rejected": "Red"},
    "ShareGPT": {"conversations": list(map(sharegpt, ASKED)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "ms-swift": {"messages": [*ASKED, GOOD], "rejected_response": "Red"},
    "ms-swift, whole": {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
}


def pairs_of(files, records, length=200):
    return read_pairs(GivenRecords(records), describe(files / "dense-plain"), length).values


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pair_is_the_templates_tokens_and_only_its_last_answers_count(files, shape):
    (pair,), tokenizer = pairs_of(files, [SHAPES[shape]]), runtime.Tokenizer.byte_level()
    for side, answer in zip(pair.sides, (GOOD, BAD), strict=True):
        assert tokenizer.decode(side.tokens.tolist()).rstrip() == tokenizer.render([*ASKED, answer]).rstrip()
        learned = tokenizer.decode(side.labels[side.labels != -100].tolist())
        assert learned.endswith(f"{answer['content']}<|im_end|>") and learned.count("<|im_end|>") == 1


def test_the_common_start_of_two_texts_is_their_prompt(files):
    (pair,), tokenizer = (
        pairs_of(files, [{"chosen": "Sky is blue", "rejected": "Sky is red"}]),
        runtime.Tokenizer.byte_level(),
    )
    end = tokenizer.text_ends[1]
    assert [side.labels[side.labels != -100].tolist() for side in pair.sides] == [[*b"blue", *end], [*b"red", *end]]


def test_useless_pairs_are_counted_and_leave_the_others_alone(files, caplog):
    good = PAIRS[0]
    changes = [
        {"rejected": good["chosen"]}, {"chosen": " "}, {"rejected": None}, {"chosen": [assistant("")]},
        {"prompt": "long " * 30}, {"chosen": "same " * 30 + "a", "rejected": "same " * 30 + "b"},
        {"chosen": "cut " * 30},
    ]  # fmt: skip
    kept = pairs_of(files, [good, *(good | change for change in changes)], 80)
    assert [pair.where for pair in kept] == ["data[0]", "data[7]"]
    assert kept[0].identity == pairs_of(files, [good])[0].identity
    for note in (
        "1 pair skipped, as both answers are the same (first: data[1])",
        "3 pairs skipped, as an answer is empty (first: data[2])",
        "2 pairs skipped, as truncation leaves no answer, or two that are the same (first: data[5]). Raise --seq-len",
        "1 pair truncated (first: data[7])",
    ):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b"}, r"data\[0\].*needs 'chosen' and 'rejected'"),
        ({"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}, "need the same prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        (SHAPES["ms-swift"] | {"rejected_images": ["b.png"]}, "with the same media"),
        ({"chosen": "yes", "rejected": "no"}, "no common start"),
        ({"chosen": "Q: A", "rejected": "Q: B", "images": ["a.png"]}, "'images', but no prompt"),
        ({"prompt": "Q", "chosen": "A", "Chosen": "Z", "rejected": "B"}, "both 'chosen' and 'Chosen'"),
        (SHAPES["TRL"] | {"context": "C"}, "list of messages, so no input or context"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "nothing to learn. 1 pair skipped"),
    ],
)
def test_records_that_are_no_pairs_are_refused(files, record, message):
    with pytest.raises(F.InputError, match=message):
        pairs_of(files, [record])


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"reasoning": "The first is kinder."}, "1 pair with a reasoning column, which is not used"),
        ({"chosen": '[{"name": "Bob", "role": "developer"}]'}, ""),
        ({"chosen": None, "response": "A", "rejected_response": "B"}, ""),
    ],
)
def test_the_answers_of_a_pair_are_learned_as_they_were_written(files, caplog, changes, warning):
    record = {"prompt": "Q", "chosen": "A"} | changes | ({} if "response" in changes else {"rejected": "B"})
    (pair,) = pairs_of(files, [record])
    learned = [runtime.Tokenizer.byte_level().decode(side.labels[side.labels != -100].tolist()) for side in pair.sides]
    assert learned == [f"{record['chosen'] or 'A'}<|im_end|>", "B<|im_end|>"]
    assert warning in caplog.text and len(caplog.records) == bool(warning)


def test_a_prompt_under_an_unknown_name_is_not_dropped_in_silence(files, caplog):
    pairs_of(files, [{"chosen": "It is blue", "rejected": "It is red"}])
    assert not caplog.records
    pairs_of(files, [{"Frage": "Sky?", "chosen": "It is blue", "rejected": "It is red"}])
    assert "1 pair read as two whole texts" in caplog.text


@pytest.mark.parametrize(
    ("record", "asked", "for_rewards", "warning"),
    [
        ({"prompt": ASKED, "messages": [user("a"), GOOD, user("b")]}, ASKED, ASKED, ""),
        ({"prompt": ASKED, "context": "The sky is blue."}, ASKED, ASKED, ""),
        ({"Prompt": ASKED, "id": 1, "ID": 2}, ASKED, ASKED, ""),
        ({"prompt": json.dumps(ASKED)}, ASKED, ASKED, ""),
        ({"prompt": "Add", "input": ["3 4"], "messages": None}, [user("Add")], "Add", ""),
        ({"instruction": "Add", "input": "3 4"}, [user("Add\n3 4")], "Add\n3 4", ""),
        ({"prompt": "Add", "input": "3 4"}, [user("Add\n3 4")], "Add", "column is added to the prompt"),
        ({"prompt": [*ASKED, assistant("It is")]}, ASKED, ASKED, "whose last message is the assistant's"),
        ({"prompt": "<|im_start|>user"}, [user("<|im_start|>user")], "<|im_start|>user", "with control tokens"),
        ({"prompt": " "}, [user(" ")], " ", "with an empty user message"),
    ],
)
def test_what_the_model_is_asked_and_what_its_rewards_see(files, caplog, record, asked, for_rewards, warning):
    (task,) = read_tasks(GivenRecords([record]), describe(files / "dense-plain"), 200, 8).values
    assert task.ids == runtime.Tokenizer.byte_level().encode_chat(asked, add_generation_prompt=True)
    assert task.prompt == for_rewards
    assert task.columns == {name: value for name, value in record.items() if name.lower() != "prompt"}
    assert warning in caplog.text and len(caplog.records) == bool(warning)


def test_dpo_starts_at_ln_2_and_learns_from_the_command_line(files, capsys):
    options = ["--model", files / "dense", "--data", files / "pairs.jsonl", "--steps", 5, "--batch", 7, "--lr", 0.003]
    status, out, _ = command(capsys, "train", "--objective", "dpo", "--beta", 0.2, *options, "--out", "run", "--json")
    assert status == 0 and json.loads(out)["accuracy"] == 1 and json.loads(out)["margin"] > 1
    assert logged(files.cwd() / "run", "loss")[0] == pytest.approx(math.log(2))


def with_rewards(settings, rewards, records=PROMPTS, **changes):
    made = dataclasses.replace(settings("grpo", reward=None, data=None, steps=1), objective="lm", **changes)
    return runtime.train(made, data=records, objective=runtime.GRPO(rewards))


def test_reward_functions_of_trl_work_unchanged(settings):
    theirs, seen = pytest.importorskip("trl.rewards"), {}

    def spy(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        seen.update(columns, prompts=prompts, completions=completions, step=trainer_state.global_step)
        log_metric("asked", len(prompts))
        log_extra("first", [ids[0] for ids in completion_ids])
        return [
            None if number == 0 else len(ids) for number, ids in zip(columns["number"], completion_ids, strict=True)
        ]

    async def waited(completions, scale):
        return [scale] * len(completions)

    class Judge:
        def __call__(self, completions, **_):
            return [1] * len(completions)

    functions = [
        spy,
        functools.partial(waited, scale=2.0),
        Judge(),
        theirs.think_format_reward,
        theirs.get_soft_overlong_punishment(6, 2),
    ]
    records = [PROMPTS[0], {"messages": [*ASKED, GOOD], "number": 1, "solution": "Blue"}]
    result = with_rewards(settings, functions, records, batch=2, reward_weights=[1, 0.5, 3, 1, 0])
    place = seen["number"].index(1)
    assert (
        seen["prompts"][place] == ASKED
        and seen["step"] == 0
        and sorted(map(str, seen["solution"])) == ["Blue"] * 3 + ["None"] * 3
    )
    lines = samples(result.out)
    assert seen["completions"] == [[assistant(line["answer"])] for line in lines]
    assert [line["reward"] for line in lines] == [
        4 + number * line["tokens"] for number, line in zip(seen["number"], lines, strict=True)
    ]
    assert "first" in lines[0]["extra"]
    assert [result.metrics[f"reward/{name}"] for name in ("asked", "waited", "Judge")] == [6, 2, 1]
    assert result.metrics.keys() >= {"reward", "reward_std", "length", "truncated", "entropy", "sampler_gap"}


def test_a_reward_is_averaged_only_over_the_batches_that_it_applies_to(settings, tmp_path):
    def rare(number, log_metric):
        if 0 in number:
            log_metric("seen", 5)
        return [None if each else 2 for each in number]

    rewards = [rare, lambda number: number]
    result = with_rewards(settings, rewards, PROMPTS[1:], batch=1, eval_data=jsonl(tmp_path, PROMPTS[:3]))
    assert "reward/rare" not in result.metrics
    assert [result.metrics[f"eval_{name}"] for name in ("reward/rare", "reward/seen")] == [2, 5]
    assert result.metrics["eval_reward"] == pytest.approx(5 / 3)


def test_a_users_own_samples_file_is_left_alone(settings, tmp_path):
    data = jsonl(tmp_path, [record | {"step": 1} for record in PROMPTS], "samples.jsonl")
    before = data.read_bytes()
    with pytest.raises(F.InputError, match=r"samples\.jsonl is no file of sampled answers"):
        runtime.train(settings("distill", data=data, out=tmp_path))
    assert data.read_bytes() == before

    with pytest.raises(F.InputError, match="`loss` must return"):  # after it has sampled
        runtime.train(settings("distill", out="again"), lambda config, params, batch: None)
    assert samples(runtime.train(settings("distill", out="again")).out, "step") == [(1,)] * 4 + [(2,)] * 4


def test_a_prompt_that_is_text_has_answers_that_are_text(settings):
    seen = []
    with_rewards(
        settings,
        lambda prompts, completions: seen.extend(prompts + completions) or [0] * 3,
        [{"prompt": "Hi"}],
        batch=1,
    )
    assert seen[:3] == ["Hi"] * 3 and all(isinstance(text, str) for text in seen[3:])


def test_a_reward_of_verl_works_on_its_records(settings):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("sums", {"index": 4})
        return {"score": len(solution_str) + ground_truth, "acc": 0.5}

    record = {"prompt": ASKED, "data_source": "sums", "reward_model": {"ground_truth": 100}, "extra_info": {"index": 4}}
    result = with_rewards(settings, compute_score, [record], batch=1)
    assert all(reward == len(answer) + 100 for reward, answer in samples(result.out, "reward", "answer"))
    assert result.metrics["reward/acc"] == 0.5


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda numbers: [math.nan if n == 3 else 0 for n in numbers], r"returned nan for the answer .* to data\[3\]"),
        (lambda numbers: ["1" if n == 3 else 0 for n in numbers], r"returned '1' for the answer .* to data\[3\]"),
        (lambda numbers: numbers[1:], r"returned 20 values for the 21 answers of the step that starts with data\["),
        (lambda numbers: 1.0, "returned 1.0 for the 21 answers"),
        (lambda numbers: [1 / (n - 3) for n in numbers], r"raised ZeroDivisionError.*inputs.py:\d+\) on data\[3\]"),
    ],
)
def test_a_wrong_reward_stops_the_run_after_a_checkpoint(settings, tmp_path, returned, message):
    def judge(number, trainer_state, **_):
        return returned(number) if trainer_state.global_step else [0.0] * len(number)

    with pytest.raises(F.InputError, match=f"the reward judge {message}.*saved in .*step-1"):
        with_rewards(settings, judge, steps=2, batch=7, max_new_tokens=2)
    assert logged(tmp_path / "run0", "step") == [1] and (tmp_path / "run0/checkpoints/step-1").is_dir()


def test_a_reward_that_fails_in_an_evaluation_loses_no_step(settings, tmp_path):
    def judge(number, trainer_state, **_):
        return [1 / (1 - trainer_state.global_step)] * len(number)

    with pytest.raises(F.InputError, match=r"saved in .*step-1"):
        with_rewards(settings, judge, eval_split=2)
    assert logged(tmp_path / "run0", "step") == [1]


def test_a_run_goes_on_once_its_reward_is_repaired_but_only_if_that_is_named_again(settings, monkeypatch, capsys):
    made = settings("grpo", reward=f"{REWARDS}:fragile", batch=7)
    with monkeypatch.context() as patch, pytest.raises(F.InputError, match=r"fragile raised KeyError.*jsonl, line 4"):
        patch.setenv("BROKEN", "1")
        runtime.train(made)
    resume = ["train", "--out", made.out, "--resume"]
    assert "cannot name code" in command(capsys, *resume)[2]
    assert "--reward gives other functions" in command(capsys, *resume, "--reward", f"{REWARDS}:even_share")[2]
    assert command(capsys, *resume, "--reward", f"{REWARDS}:fragile")[0] == 0
    assert_identical(leaves(f"{made.out}/model"), leaves(runtime.train(settings("grpo", batch=7)).folder))


@pytest.mark.parametrize("steps", [2, 4])
def test_a_run_with_equal_rewards_says_that_it_learns_nothing(settings, caplog, steps):
    result = with_rewards(settings, lambda completions: [0.1] * len(completions), steps=steps, max_new_tokens=1)
    assert caplog.text.count("learning nothing: since step 1") == 1
    assert set(logged(result.out, "equal_groups", "grad_norm")) == {(1, 0)}


def test_prompts_that_leave_no_room_are_counted(settings, tmp_path, caplog):
    data = jsonl(tmp_path, [*PROMPTS, {"prompt": "long " * 30}])
    runtime.train(settings("distill", data=data, seq_len=80, steps=1))
    assert "1 prompt skipped, as there is no room for an answer" in caplog.text and "line 8" in caplog.text


def test_a_teacher_with_another_vocabulary_is_refused(settings, files, tmp_path):
    with pytest.raises(F.InputError, match="another vocabulary: 288 tokens"):
        runtime.train(settings("distill", teacher=small_model(tmp_path / "wider", vocab_size=288)))
    path = shutil.copytree(files / "teacher", tmp_path / "swapped") / "tokenizer.json"
    stored = json.loads(path.read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(stored))
    with pytest.raises(F.InputError, match="same ids to other tokens"):
        runtime.train(settings("distill", teacher=path.parent))


def test_a_run_cannot_resume_with_another_teacher(settings, files):
    made = settings("distill")
    runtime.train(made, on_step=lambda metrics: True)
    with pytest.raises(F.InputError, match="--teacher gives other weights"):
        runtime.train(dataclasses.replace(made, resume=True, teacher=files / "dense"))


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("dpo", {"objective": "lm", "beta": 0.1}, "--beta has no effect with the objective lm. Choose dpo, grpo or"),
        ("dpo", {"group": 4}, "--group has no effect with --objective dpo"),
        ("dpo", {"simpo_margin": 1}, "--simpo-margin has no effect with --preference-loss dpo"),
        ("dpo", {"beta": 0}, "--beta 0 would learn nothing"),
        ("dpo", {"data": None}, "needs pairs"),
        ("grpo", {"reward": None}, "needs a reward"),
        ("grpo", {"reward": REWARDS}, "must be FILE.py:FUNCTION"),
        ("grpo", {"reward": f"{REWARDS}:missing"}, "defines no 'missing'"),
        ("grpo", {"reward": f"{REWARDS}:os"}, "must be a function"),
        ("grpo", {"reward_weights": "1,2"}, "one number for each reward"),
        ("grpo", {"group": 1}, "--group 1"),
        ("grpo", {"temperature": 0}, "--temperature 0 must be at least"),
        ("grpo", {"seq_len": 6}, "leaves no room for a prompt"),
        ("grpo", {"policy_loss": "cispo", "clip_low": 0.1}, "--clip-low has no effect"),
        ("distill", {"teacher": None}, "needs --teacher"),
        ("distill", {"teacher": "./nowhere"}, "--teacher ./nowhere"),
    ],
)
def test_options_that_cannot_work_are_refused(settings, objective, changes, message):
    with pytest.raises(F.InputError, match=message):
        runtime.train(settings(objective, **changes))


def test_a_reward_that_needs_a_missing_column_is_refused_at_once(settings):
    with pytest.raises(F.InputError, match=r"needs `solution`, which is no column.*number"):
        with_rewards(settings, lambda completions, solution, **_: [])
