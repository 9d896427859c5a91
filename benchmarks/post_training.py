"""One step of GRPO with LoRA, at a released shape with random weights: its time, its memory and the sampler's gap.

    python benchmarks/post_training.py [--model qwen3.5-4b] [--prompts 32] [--group 8] [--new-tokens 512]
    python benchmarks/post_training.py trl [--vllm FOLDER]      # the same work in TRL

TRL samples with transformers, or with vLLM on the same GPU, which sleeps during the update. FOLDER then gives the
model's shapes, as for loads.py. torch's peak then also counts the memory that the sleeping vLLM has given back.

No answer stops early, and the reward is a function of the ids that costs nothing. The first step compiles kernels and
captures graphs, so the last one is reported. Times are the wall clock, with the device waited for.
"""

import argparse
import random
import tempfile
import time
from contextlib import nullcontext
from unittest import mock

import torch
from decoding import random_model
from loads import local_vllm

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.data import GivenRecords
from deltafold.runtime.system.devices import choose_device, device_name, peak_memory
from deltafold.runtime.training.given import Given
from deltafold.runtime.training.train_step import Stepper

RANK, RATE, WORDS = 16, 1e-5, 200


def even_share(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def prompts(args: argparse.Namespace) -> list[list[int]]:
    return [random.Random(seed).choices(range(2, WORDS), k=args.prompt_tokens) for seed in range(args.prompts)]


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def storages(params: dict) -> dict[int, int]:
    return {leaf.untyped_storage().data_ptr(): leaf.untyped_storage().nbytes() for leaf in F.tree.leaves(params)}


def ours(args: argparse.Namespace, device: torch.device) -> None:
    ckpt = random_model(args.model, False, device)
    answers = args.prompts * args.group
    settings = runtime.Settings(
        steps=args.steps, lora_rank=RANK, lr=RATE, warmup=0, schedule="constant", dtype="bfloat16", device=str(device),
        batch=args.batch, accumulate=args.prompts // args.batch, group=args.group, max_new_tokens=args.new_tokens,
        max_batch=answers, sampler_cache=args.sampler_cache, remat=args.remat,
    )  # fmt: skip
    data = GivenRecords({"input_ids": ids} for ids in prompts(args))
    stepper = Stepper(ckpt, settings, given=Given(objective=runtime.GRPO(even_share), data=data))
    objective = stepper.objective
    tasks, _ = objective.datasets()
    objective.begin(stepper.model(), tasks, None)

    for step in range(args.steps):
        start = now(device)
        metrics = stepper.step(tasks.batch(step, rows=args.prompts, seed=0)).wait()
        seconds, sampling, handover = now(device) - start, metrics["sampling_seconds"], metrics["handover_seconds"]
        print(
            f"step {step + 1}: {seconds:.2f} s = {handover:.3f} handing over ({handover / seconds:.2%}) + "
            f"{sampling:.2f} sampling + {seconds - sampling - handover:.2f} rewards, packing and the update; "
            f"mean gap in log-probabilities {metrics['sampler_gap']:.4f}; gradient norm {metrics['grad_norm']:.3g}; "
            f"peak {peak_memory(device) / 2**30:.1f} GiB; engine {'kept' if objective.sampler.engine else 'released'}",
            flush=True,
        )
    assert metrics["length"] == args.new_tokens

    if (engine := objective.sampler.engine) is not None:
        given, trained = storages(ckpt.params), storages(stepper.params)
        sampled = storages(engine._open().runner.weights.params)
        base = storages(stepper.weights.frozen)
        print(
            f"base weights: {sum(base.values()) / 2**30:.2f} GiB, "
            f"{'held once' if base.keys() <= sampled.keys() & given.keys() else 'COPIED'}; the engine's own weights "
            f"(the stacked adapter): {sum(size for at, size in sampled.items() if at not in trained) / 2**20:.1f} MiB",
            flush=True,
        )
    objective.sampler.release()
    tuned = runtime.Checkpoint(ckpt.config.with_mtp_heads(0), stepper.params)
    cache_tokens = answers * (args.prompt_tokens + args.new_tokens + 64)
    with runtime.Engine(tuned, max_batch=answers, cache_tokens=cache_tokens) as engine:
        for limit in min(args.new_tokens, 24), args.new_tokens:  # the first pass captures the graphs
            engine.set_params(tuned.params)  # which forgets the prompts
            start = now(device)
            for number, ids in enumerate(ids for ids in prompts(args) for _ in range(args.group)):
                engine.submit(ids, limit, temperature=1.0, seed=number)
            while engine.busy:
                engine.step()
            bare = now(device) - start
    tokens = answers * args.new_tokens
    print(
        f"sampling: {tokens / sampling:,.0f} tokens/s in the step, {tokens / bare:,.0f} by a bare engine: "
        f"{bare / sampling:.1%}"
    )


def with_trl(args: argparse.Namespace, device: torch.device) -> None:
    vllm = mock.patch("trl.generation.vllm_generation.LLM", local_vllm()) if args.vllm else nullcontext()
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    from deltafold.models.families.config_json import to_json

    config = models.preset(args.model).with_mtp_heads(0)
    stored = transformers.AutoConfig.for_model(**to_json(config)).get_text_config()
    kind, sampling = transformers.AutoModelForCausalLM, {"generation_kwargs": {"min_new_tokens": args.new_tokens}}
    if args.vllm:  # which knows this family only with its vision tower
        kind, stored = transformers.AutoModelForImageTextToText, transformers.AutoConfig.from_pretrained(args.vllm)
        sampling = {
            "use_vllm": True, "vllm_enable_sleep_mode": True, "vllm_gpu_memory_utilization": 0.6,
            "vllm_max_model_length": max(4096, args.prompt_tokens + args.new_tokens),
            "generation_kwargs": {"ignore_eos": True, "stop_token_ids": [], "detokenize": False},
        }  # fmt: skip
    with torch.device(device):
        model = kind.from_config(stored, dtype=torch.bfloat16)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    records = [{"prompt": " ".join(f"w{token}" for token in ids)} for ids in prompts(args)]
    marks = {}

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        marks["sampled"], marks["length"] = now(device), sum(map(len, completion_ids)) / len(completion_ids)
        print(f"TRL: sampled in {marks['sampled'] - marks['start']:.2f} s", flush=True)
        return even_share(completion_ids)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            marks["start"] = now(device)

        def on_step_end(self, *_: object, **__: object) -> None:
            end = now(device)
            print(
                f"TRL {trl.__version__}, {'vLLM' if args.vllm else 'transformers'}: {end - marks['start']:.2f} s = "
                f"{marks['sampled'] - marks['start']:.2f} sampling + {end - marks['sampled']:.2f} the update; "
                f"mean length {marks['length']:.0f}; peak {peak_memory(device) / 2**30:.1f} GiB",
                flush=True,
            )

    with tempfile.TemporaryDirectory() as out, vllm:
        options = trl.GRPOConfig(
            out, max_steps=args.steps, learning_rate=RATE, lr_scheduler_type="constant", num_generations=args.group,
            per_device_train_batch_size=args.batch * args.group, gradient_accumulation_steps=args.prompts // args.batch,
            max_completion_length=args.new_tokens, gradient_checkpointing=args.remat, use_cpu=device.type == "cpu",
            bf16=device.type != "cpu", save_strategy="no", report_to=[], disable_tqdm=True, **sampling,
        )  # fmt: skip
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        trl.GRPOTrainer(
            model, reward, options, datasets.Dataset.from_list(records), processing_class=tokenizer, peft_config=lora,
            callbacks=[Clock()],
        ).train()  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", nargs="?", choices=["deltafold", "trl"], default="deltafold")
    parser.add_argument("--model", default="qwen3.5-4b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1, help="prompts in a micro-batch")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--vllm", metavar="FOLDER", help="TRL samples with vLLM")
    parser.add_argument("--remat", action="store_true", help="for TRL, gradient checkpointing")
    parser.add_argument("--sampler-cache", choices=["auto", "keep", "release"], default="keep")
    args = parser.parse_args()
    if args.prompts % args.batch:
        parser.error("--batch must divide --prompts")
    if args.vllm and args.trainer != "trl":
        parser.error("--vllm goes with trl")
    device = choose_device(args.device)
    print(f"{device_name(device)}, {args.model}: {args.prompts} prompts x {args.group} x {args.new_tokens} new tokens")
    (with_trl if args.trainer == "trl" else ours)(args, device)


if __name__ == "__main__":
    main()
