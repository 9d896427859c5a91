"""What `grpo` and `distill` share: the model answers prompts, and trains on the ids that it sampled."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ... import functional as F
from ...functional.batches.batch import IGNORE
from ...functional.core.tree import Tree
from ...models.inference.layer_caches import check_decodes
from ..data.files import open_binary
from ..engine.engine import check_drafts
from ..settings import USUAL_LENGTH, Settings
from ..system.files import writing
from ..system.launch import rank_count
from .datasets import Data
from .examples import Examples, HeldOut
from .live_model import LiveModel
from .post_training import Answered, Part, PostTraining, on_first_rank
from .prompts import Task, read_tasks
from .sampler import Answer, Sampler

SAMPLES = "samples.jsonl"
SAMPLING_OPTIONS = ("group", "max_new_tokens", "temperature", "drafts", "max_batch", "sampler_cache")
_USUAL_ANSWER = 512
_FIRST_SAMPLE = b'{"step": 1, "record": '  # how `keep_samples` begins its file


def check_sampler_cache(settings: Settings, ranks: int) -> None:
    if settings.sampler_cache == "keep" and ranks > 1:
        raise F.InputError(
            "--sampler-cache keep does not work on a mesh, where the sampler gathers the weights anew in each step. "
            "Leave it out."
        )


class OnPolicy(PostTraining):
    unit = "prompt"
    replays_routes: ClassVar[bool] = False
    _has_written = False

    def defaults(self) -> dict[str, Any]:
        settings, config = self.settings, self.model.config
        most = min(settings.seq_len or config.max_positions, config.max_positions)
        limit = settings.max_new_tokens or min(_USUAL_ANSWER, most // 2)
        if limit >= most:
            within = f"--seq-len {most}" if most == settings.seq_len else f"the model's {most} positions"
            raise F.InputError(f"--max-new-tokens {limit} leaves no room for a prompt in {within}.")
        check_drafts(settings.drafts or 0, len(config.mtp_blocks))
        for block in (*config.blocks, *config.mtp_blocks[: bool(settings.drafts)]):
            for layer in block:
                check_decodes(layer)
        check_sampler_cache(settings, rank_count(settings.nproc))
        return super().defaults() | {
            "max_new_tokens": limit, "seq_len": min(USUAL_LENGTH + limit, most), "temperature": 1.0, "drafts": 0,
            "max_batch": 256, "sampler_cache": "auto",
        }  # fmt: skip

    def read(self, data: Any) -> Examples:
        return read_tasks(data, self.model, self.settings.seq_len, self.settings.max_new_tokens or 1)

    def datasets(self) -> tuple[Data, Data | None]:
        if self.settings.out is not None and not self.settings.resume:
            _require_own_samples(Path(self.settings.out, SAMPLES))
        return super().datasets()

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, self.settings, self.replays_routes)

    def text_of(self, task: Task, answer: Answer) -> str | None:
        tokenizer = self.model.tokenizer
        tokens = answer.tokens if answer.is_truncated else answer.tokens[:-1]
        return None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True, after=task.ids)

    def document(self, task: Task, answer: Answer, per_token: Mapping[str, Any], **per_document: float) -> Answered:
        tokens = np.array(task.ids + answer.tokens)
        labels = np.where(np.arange(len(tokens)) < len(task.ids), IGNORE, tokens)
        return Answered(tokens, labels, task.items, task.where, per_token, per_document)

    def parts(
        self,
        tasks: Sequence[Task],
        groups: Sequence[Sequence[Answer]],
        documents: Sequence[Sequence[Answered]],
        model: LiveModel,
        figures: Mapping[str, float],
    ) -> list[Part]:
        """Micro-batches of each task's `documents`, with `figures` and those of its sampled group."""
        answers = [answer for group in groups for answer in group]
        tokens = sum(len(answer.tokens) for answer in answers)
        sampling = {
            "length": tokens / len(answers),
            "truncated": sum(answer.is_truncated for answer in answers) / len(answers),
            # Tokens are drawn from the whole distribution, so their mean surprise estimates its entropy without bias.
            "entropy": -sum(sum(answer.logprobs) for answer in answers) / tokens,
            **({} if isinstance(tasks, HeldOut) else self.sampler.seconds),
        }
        by_part = [[each for group in part for each in group] for part in self.by_part(documents, model)]
        parts = self.packed(by_part, model, (sum(map(len, documents)),), {**sampling, **figures})
        if not isinstance(tasks, HeldOut) or self.settings.sampler_cache == "release":
            self.sampler.make_room(max(part.context.length for part in parts), model.shards["norm"].device)
        return parts

    def keep_samples(
        self,
        tasks: Sequence[Task],
        groups: Sequence[Sequence[Answer]],
        model: LiveModel,
        judged: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Add a line to the run's file for each answer that trains, with what is `judged` of it."""
        if self.settings.out is None or isinstance(tasks, HeldOut):
            return
        path, step = Path(self.settings.out, SAMPLES), model.step + 1

        def write() -> None:
            pairs = [(task, answer) for task, group in zip(tasks, groups, strict=True) for answer in group]
            lines = [
                {
                    "step": step, "record": task.where, "prompt": task.prompt,
                    "answer": answer.tokens if self.model.tokenizer is None else self.text_of(task, answer),
                    "tokens": len(answer.tokens), "truncated": answer.is_truncated, **more,
                }
                for (task, answer), more in zip(pairs, judged or [{}] * len(pairs), strict=True)
            ]  # fmt: skip
            with writing(path):
                if not self._has_written:
                    _forget_from(path, step)
                with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)

        on_first_rank(write, model)
        self._has_written = True

    def finish(self, frozen: Tree, out: Path, result: Path | None, summary: Mapping[str, Any]) -> None:
        self.sampler.release()


def _require_own_samples(path: Path) -> None:
    """A new run cuts and extends the file, which is right only if a run that never finished a step has left it."""
    if not path.is_file():
        return
    with open_binary(path) as file:
        start = file.read(len(_FIRST_SAMPLE))
    if not _FIRST_SAMPLE.startswith(start):
        raise F.InputError(f"{path} is no file of sampled answers, and this run would change it. Name another --out.")


def _forget_from(path: Path, step: int) -> None:
    """Cut off the steps that a resumed run takes again, and a line that a crash left unfinished."""
    if not path.exists():
        return
    with path.open("rb+") as file:
        kept = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
            except (ValueError, KeyError, TypeError):  # someone's own line does no harm
                pass
            kept += len(line)
        file.truncate(kept)
