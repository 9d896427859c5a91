"""TRL's own trainers compute each loss and its gradient on a tiny Qwen3.5, and ours must give the same."""

import copy
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from support.oracles import random_qwen

ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "output_dir": "trl"}
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green and far away."},
    {"prompt": "Two and two make", "chosen": " four, of course.", "rejected": " five"},
    {"prompt": "Hi", "chosen": " there", "rejected": " no"},
]
LIMIT, TEMPERATURE = 9, 0.7


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model, and another for a reference or a teacher."""
    made = [tmp_path_factory.mktemp(name) for name in ("model", "other")]
    for seed, folder in enumerate(made):
        random_qwen(folder, seed=seed)
        runtime.Tokenizer.byte_level().save(folder)
    return made


def trainer_of(kind, args, folders, records, **more):
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0])
    data = datasets.Dataset.from_list(records)
    return kind(model=random_qwen(seed=0), args=args, train_dataset=data, processing_class=tokenizer, **more)


def assert_same(trainer, inputs, loss, folders, tmp_path):
    """`loss(config, params)` against the trainer's on its `inputs`."""
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    expected.backward()
    holder = random_qwen()
    holder.load_state_dict({name: leaf.grad for name, leaf in trainer.model.named_parameters()})
    holder.save_pretrained(tmp_path / "gradients")
    wanted = F.tree.paths(runtime.load(tmp_path / "gradients").params)

    ckpt = runtime.load(folders[0])
    value, grads = F.value_and_grad(partial(loss, ckpt.config))(ckpt.params)
    torch.testing.assert_close(value, expected.detach(), rtol=2e-5, atol=1e-6)
    assert F.global_norm(wanted) > 1e-2
    for path, grad in F.tree.paths(grads).items():
        assert (grad - wanted[path]).norm() <= 1e-4 * wanted[path].norm(), path


def packed(ids, real, learned, **per_token):
    """TRL's padded rows as documents."""
    real = real.bool()
    labels = torch.where(learned.bool(), ids, -100)

    def rows(values):
        return [row[kept] for row, kept in zip(values, real, strict=True)]

    return F.pack(rows(ids), 64, rows(labels), per_token={name: rows(values) for name, values in per_token.items()})


def in_pairs(rows):
    """TRL has all the chosen answers first."""
    return rows.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


@pytest.mark.parametrize(("kind", "sft_weight"), [("dpo", 0.0), ("ipo", 0.0), ("dpo", 0.7)])
def test_losses_with_a_reference(trl, folders, tmp_path, kind, sft_weight):
    losses = {"loss_type": [kind.replace("dpo", "sigmoid"), "sft"], "loss_weights": [1.0, sft_weight]}
    args = trl.DPOConfig(beta=0.3, **losses, **ON_CPU)
    trainer = trainer_of(trl.DPOTrainer, args, folders, PAIRS, ref_model=random_qwen(seed=1))
    inputs = trainer.data_collator(list(trainer.train_dataset))
    batch = packed(*(in_pairs(inputs[name]) for name in ("input_ids", "attention_mask", "completion_mask")))
    other = runtime.load(folders[1])
    reference = models.token_logprobs(other.config, other.params, batch)

    def loss(config, params):
        return models.preference_loss(config, params, batch, reference, kind=kind, beta=0.3, sft_weight=sft_weight)[0]

    assert_same(trainer, inputs, loss, folders, tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["simpo", "orpo"])
def test_losses_without_a_reference(trl, folders, tmp_path, kind):
    from trl.experimental import cpo, orpo

    common = {"beta": 1.5, "remove_unused_columns": False, **ON_CPU}
    if kind == "simpo":
        args = cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, simpo_gamma=0.8, **common)
        trainer = trainer_of(cpo.CPOTrainer, args, folders, PAIRS)
    else:
        trainer = trainer_of(orpo.ORPOTrainer, orpo.ORPOConfig(**common), folders, PAIRS)
    inputs = trainer.data_collator(list(trainer.train_dataset))
    joined = trainer.concatenated_inputs(inputs)
    ids, real, labels = (in_pairs(joined[f"concatenated_{name}"]) for name in ("input_ids", "attention_mask", "labels"))
    batch = packed(ids, real, real, is_answer=labels != -100)
    options = {"kind": kind, "beta": 1.5, "margin": 0.8, "sft_weight": float(kind == "orpo")}

    def loss(config, params):
        return models.preference_loss(config, params, batch, is_answer=batch.per_token["is_answer"], **options)[0]

    assert_same(trainer, inputs, loss, folders, tmp_path)


def answered(inputs, **per_token):
    """Cuts TRL's sampled answers to different lengths, and packs them."""
    lengths = torch.tensor([9, 2, 5, 7, 1, 4])
    mask = inputs["completion_mask"] = inputs["completion_mask"] * (torch.arange(LIMIT) < lengths[:, None])
    inputs["num_items_in_batch"] = mask.sum()

    def after_prompt(values):
        return torch.cat([torch.zeros_like(inputs["prompt_mask"]), values], 1)

    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    real = torch.cat([inputs["prompt_mask"], mask], 1)
    return packed(ids, real, after_prompt(mask), **{name: after_prompt(values) for name, values in per_token.items()})


@pytest.mark.parametrize(
    ("kind", "scale", "is_first_update", "beta"),
    [
        ("dapo", "group", True, 0.0), ("dapo", "batch", False, 0.2), ("grpo", "group", False, 0.2),
        ("grpo", "group", True, 0.2), ("dr_grpo", "none", False, 0.0), ("gspo", "group", False, 0.2),
        ("cispo", "group", False, 0.0),
    ],
)  # fmt: skip
def test_policy_losses(trl, folders, tmp_path, kind, scale, is_first_update, beta):
    rewards = [1.0, 0.25, -0.5, 2.0, None, 0.5]
    clip = {"gspo": (0.05, 0.08), "cispo": (1.0, 1.2)}.get(kind, (0.2, 0.28))
    args = trl.GRPOConfig(
        loss_type=kind.replace("gspo", "grpo"), importance_sampling_level="sequence" if kind == "gspo" else "token",
        scale_rewards=scale, epsilon=clip[0], epsilon_high=clip[1], temperature=TEMPERATURE, num_generations=3,
        per_device_train_batch_size=6, max_completion_length=LIMIT, **ON_CPU,
    )  # fmt: skip
    records = [{"prompt": pair["prompt"]} for pair in PAIRS[:2] for _ in range(3)]
    trainer = trainer_of(trl.GRPOTrainer, args, folders, records, reward_funcs=lambda **_: rewards)
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(copy.deepcopy(records))
    advantages = models.group_advantages(
        torch.tensor([torch.nan if x is None else x for x in rewards]).view(2, 3), scale
    )
    torch.testing.assert_close(advantages.flatten(), inputs["advantages"])

    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    with torch.no_grad():
        now = trainer._get_per_token_logps_and_entropies(trainer.model, ids, real, LIMIT)[0]
    old, reference, sampled = now + 0.5 * torch.randn(3, *now.shape, generator=torch.Generator().manual_seed(0))
    inputs |= {"ref_per_token_logps": reference, "sampling_per_token_logps": sampled}
    inputs |= {} if is_first_update else {"old_per_token_logps": old}
    vars(trainer).update(
        beta=beta, use_vllm=True, vllm_importance_sampling_correction=True, vllm_importance_sampling_clip_max=2.0,
        vllm_importance_sampling_mode="token_truncate",
    )  # fmt: skip
    batch = answered(inputs, old=old, reference=reference, sampled=sampled)
    options = {"kind": kind, "temperature": TEMPERATURE, "clip": clip, "beta": beta, "max_new_tokens": LIMIT}
    options |= batch.per_token | ({"old": None} if is_first_update else {})

    def loss(config, params):
        value, metrics = models.policy_loss(config, params, batch, advantages.flatten(), **options)
        assert (metrics["clipped"] == 0) == is_first_update
        return value

    assert_same(trainer, inputs, loss, folders, tmp_path)


@pytest.mark.parametrize("kind", ["forward", "reverse"])
def test_distillation_in_chunks(trl, folders, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("deltafold.functional.ops.losses.CHUNK_LOGITS", 272 * 5)
    args = trl.DistillationConfig(beta=float(kind == "reverse"), temperature=TEMPERATURE, **ON_CPU)
    trainer = trainer_of(trl.DistillationTrainer, args, folders, PAIRS, teacher_model=random_qwen(seed=1))
    ids = torch.randint(256, (6, 4 + LIMIT), generator=torch.Generator().manual_seed(0))
    inputs = {"prompt_ids": ids[:, :4], "completion_ids": ids[:, 4:]}
    inputs |= {name.replace("ids", "mask"): torch.ones_like(values) for name, values in inputs.items()}
    batch, teacher = answered(inputs), runtime.load(folders[1])

    def loss(config, params):
        options = {"kind": kind, "temperature": TEMPERATURE}
        return models.distillation_loss(config, params, batch, teacher.config, teacher.params, **options)

    assert_same(trainer, inputs, loss, folders, tmp_path)
