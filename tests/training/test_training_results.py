"""What a run learns, against transformers and against itself."""

import dataclasses
import logging
import re
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.dispatch import say_once
from deltafold.runtime.training.flops import Cost
from deltafold.runtime.training.readings import Moment, Reading
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import Worker
from support.data_files import BYTES, jsonl
from support.model_folders import assert_same_bytes, read_settings, read_tensors
from support.oracles import oracle_logits, random_documents, random_qwen, relative_error
from support.runs import assert_identical, leaves, logged, phrases, small_model


def test_twenty_steps_follow_transformers_with_torch_adamw(settings, tmp_path):
    import transformers

    model = random_qwen(tmp_path / "base")
    data = jsonl(tmp_path, [{"input_ids": ids} for ids in random_documents(*range(12, 40, 3))])
    run = settings(model=tmp_path / "base", data=data, steps=20, batch=1, lr=2e-3, weight_decay=0.1, warmup=3)
    result = runtime.train(dataclasses.replace(run, schedule="linear", clip=0.5))

    groups = [[weight for weight in model.parameters() if (weight.ndim > 1) == matrix] for matrix in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.1)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    expected = []
    for step, batch in zip(range(20), runtime.batches(data, None, rows=1, length=40, epochs=None), strict=False):
        rate = 2e-3 * ((step + 1) / 3 if step < 3 else (20 - step) / 17)
        for group in optimizer.param_groups:
            group["lr"] = rate
        documents = F.unpack(batch, batch.tokens)
        logits = torch.cat([oracle_logits(model, ids)[:-1] for ids in documents])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]))
        optimizer.zero_grad()
        loss.backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), rate))
        optimizer.step()

    torch.testing.assert_close(logged(result.out, "loss", "grad_norm", "lr"), expected, rtol=1e-4, atol=0)
    trained = transformers.AutoModelForCausalLM.from_pretrained(result.folder).state_dict()
    for name, weight in model.state_dict().items():
        assert relative_error(trained[name] - start[name], weight - start[name]) < 1e-3, name


@pytest.mark.parametrize("options", [{"weighting": "sqrt", "mtp_depth": 2}, {"lora_rank": 2, "lora_dropout": 0.3}])
def test_every_split_of_a_batch_is_the_same_run(settings, moe, options):
    whole = runtime.train(settings(model=moe, batch=4, **options))
    split = runtime.train(settings(model=moe, batch=1, accumulate=4, remat=True, **options))
    columns = "loss", "balance", "grad_norm", "tokens"
    torch.testing.assert_close(logged(split.out, *columns), logged(whole.out, *columns), rtol=2e-5, atol=0)
    torch.testing.assert_close(read_tensors(split.folder), read_tensors(whole.folder), rtol=0, atol=2e-5)


def test_lora_lowers_held_out_loss_and_eval_agrees(settings, dense, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    held = phrases(tmp_path / "held.jsonl", 7, seed=1)
    run = settings(lora_rank=4, lora_targets="attention", steps=6, lr=1e-2, eval_data=held, eval_every=4)
    result = runtime.train(run)
    assert [row["step"] for row in logged(result.out) if "eval_loss" in row] == [4, 6]
    assert result.metrics["eval_loss"] < result.metrics["initial_eval_loss"] - 0.05
    assert "LoRA on 1 in_proj_qkv" in caplog.text and "gate_proj" not in caplog.text

    scoring = runtime.Settings(model=dense, data=held, seq_len=64, batch=3, device="cpu")
    assert runtime.evaluate(scoring)["loss"] == pytest.approx(result.metrics["initial_eval_loss"], rel=1e-5)
    tuned = runtime.evaluate(dataclasses.replace(scoring, adapter=result.folder))
    assert tuned["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-5)

    further = runtime.train(settings(adapter=result.folder, steps=1, eval_data=held))
    assert further.metrics["initial_eval_loss"] == pytest.approx(tuned["loss"], rel=1e-5)
    assert read_tensors(further.folder).keys() == read_tensors(result.folder).keys()


def test_evaluation_is_the_mean_over_tokens(dense, texts):
    model, (batch,) = runtime.load(dense), runtime.batches(texts, BYTES, rows=32, length=40)
    counted = batch.labels[:, 1:] != -100
    logits = models.logits(model.config, model.params, batch)[:, :-1]
    expected = torch.nn.functional.cross_entropy(logits[counted], batch.labels[:, 1:][counted])
    scores = runtime.evaluate(runtime.Settings(model=dense, data=texts, seq_len=40, batch=3, device="cpu"))
    assert scores["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert (scores["tokens"], scores["records"]) == (counted.sum(), 20)


def test_every_loss_option_reaches_the_model(settings, moe, texts):
    options = models.LossOptions(
        mtp_depth=2, mtp_loss="tv", mtp_weight=0.7, mtp_normed_input=False, mtp_detach_inputs=True,
        mtp_detach_head=True, balance_weight=0.3, balance_pooled=True, router_z_weight=0.02,
    )  # fmt: skip
    assert all(value != getattr(models.LossOptions(), name) for name, value in vars(options).items())
    row = runtime.train(settings(model=moe, steps=1, **vars(options))).metrics
    model, batch = runtime.load(moe), next(runtime.batches(texts, BYTES, rows=2, length=40))
    grad_fn = F.value_and_grad(lambda params: models.loss(model.config, params, batch, options=options), has_aux=True)
    (loss, metrics), grads = grad_fn(model.params)
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), F.global_norm(grads).item()), rel=1e-6)
    assert row["mtp_acceptance"] == pytest.approx(metrics["mtp_acceptance"].tolist())
    assert row["mtp_tv"] == pytest.approx((1 - metrics["mtp_acceptance"]).tolist(), abs=1e-6)
    assert row["expert_load"] == pytest.approx((4 * metrics["expert_load"].amax(1)).tolist())


@pytest.mark.parametrize("dtype", ["bfloat16", "float8"])
def test_mtp_only_changes_the_head_alone(settings, dense, dtype):
    result = runtime.train(settings(mtp_only=True, dtype=dtype))
    before, after = read_tensors(dense), read_tensors(result.folder)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("mtp.")}


@pytest.mark.parametrize(("heads", "depth"), [(1, 3), (2, None)])
def test_new_heads_learn_and_are_exported(settings, tmp_path, heads, depth):
    headless = small_model(tmp_path / "headless", mtp_heads=0)
    result = runtime.train(settings(model=headless, mtp_only=True, mtp_heads=heads, mtp_depth=depth, eval_split=3))
    assert len(result.metrics["mtp_ce"]) == (depth or heads)
    assert len(runtime.load(result.folder).params["mtp"]) == heads
    assert_identical(leaves(result.out / "checkpoints/step-3"), leaves(result.folder))
    assert result.metrics["eval_loss"] == result.metrics["initial_eval_loss"]


def test_depth_0_never_holds_the_head_and_exports_it_unchanged(settings, dense):
    run = settings(mtp_depth=0, dtype="bfloat16")
    assert "mtp" not in Stepper(runtime.load(dense), run).params
    result = runtime.train(run)
    assert "mtp" not in runtime.load_state(result.out / "checkpoints/step-3")["params"]
    heads = [{k: x for k, x in read_tensors(at).items() if k.startswith("mtp.")} for at in (result.folder, dense)]
    assert heads[0] and "mtp" not in result.metrics
    assert_same_bytes(*heads)


def test_master_weights_start_from_the_stored_precision(settings, dense):
    result = runtime.train(settings(dtype="bfloat16", lr=0, steps=1))
    assert_same_bytes(read_tensors(result.folder), read_tensors(dense))
    assert runtime.load_state(result.out / "checkpoints/step-1")["params"]["norm"].dtype == torch.bfloat16


@pytest.mark.parametrize(("precision", "bytes_each"), [("mixed", 12), ("lean", 4)])
def test_16_bit_runs_follow_float32(settings, precision, bytes_each):
    exact, rounded = (
        runtime.train(settings(steps=6, **x)) for x in ({}, {"dtype": "bfloat16", "precision": precision})
    )
    assert logged(rounded.out, "loss") == pytest.approx(logged(exact.out, "loss"), rel=5e-3)
    state = runtime.load_state(rounded.out / "checkpoints/step-6")
    size = sum(leaf.nbytes for leaf in F.tree.leaves(state["optimizer"]))
    assert size / sum(leaf.numel() for leaf in F.tree.leaves(state["params"])) == pytest.approx(bytes_each, rel=0.01)


def test_fp8_base_stays_frozen_for_lora_and_expands_for_full_training(settings, tmp_path):
    base = small_model(tmp_path / "fp8", dtype="float8")
    run = settings(model=base, dtype="float8", lora_rank=2, steps=1, eval_split=3)
    stepper = Stepper(runtime.load(base), run)
    assert stepper.weights.frozen["layers"][0]["mlp"]["down"]["weight"].dtype == torch.float8_e4m3fn
    assert all(".lora." in path for path in F.tree.paths(stepper.state) if "count" not in path)
    adapted, full = runtime.train(run), runtime.train(settings(model=base, steps=1, eval_split=3))
    assert adapted.metrics["ce"] == pytest.approx(full.metrics["ce"], rel=2e-3)
    assert "quantization_config" not in read_settings(full.folder)


def test_stepper_leaves_its_checkpoint_alone_and_writes_nothing(settings, dense, texts, tmp_path):
    model, run = runtime.load(dense), settings()
    stepper = Stepper(model, run)
    readings = [stepper.step(batch) for batch in list(runtime.batches(texts, BYTES, rows=2, length=40))[:3]]
    assert not list(tmp_path.iterdir())
    assert_identical(F.tree.paths(model.params), leaves(dense))
    assert [reading.wait()["loss"] for reading in readings] == logged(runtime.train(run).out, "loss")


@pytest.mark.parametrize("options", [{"precision": "lean"}, {"lora_rank": 2, "accumulate": 2, "dtype": "bfloat16"}])
def test_a_step_reads_no_device_value(settings, dense, options, monkeypatch):
    """Meta tensors have no values, so reading one raises."""
    from deltafold.runtime.training import train_step as module

    monkeypatch.setattr(module, "Reading", lambda step, values, *rest: type("Read", (), {"end": None, **values}))
    monkeypatch.setattr(module, "Moment", lambda device: None)
    monkeypatch.setattr(module, "peak_flops", lambda device: None)
    stepper = Stepper(runtime.load(dense), settings(**options), worker=Worker(torch.device("meta")))
    reading = stepper.step(F.pack(random_documents(30, 20, 7), 32))
    assert reading.loss.is_meta and reading.skipped.is_meta


def test_own_loss_and_callback(settings):
    def doubled(config, params, batch, **keywords):
        loss, _ = models.loss(config, params, batch, **keywords)
        return 2 * loss, {"plain": loss}

    seen = []
    result = runtime.train(settings(mtp_depth=2), doubled, seen.append)
    assert seen == logged(result.out)
    assert seen[0]["loss"] == 2 * seen[0]["plain"] == 2 * logged(runtime.train(settings(mtp_depth=2)).out, "loss")[0]
    with pytest.raises(F.InputError, match="--remat needs your `loss` to take the keyword argument `run`"):
        runtime.train(settings(remat=True), lambda config, params, batch: models.loss(config, params, batch))


def test_a_metric_never_overwrites_one_of_the_trainers(settings):
    def with_clashes(config, params, batch):
        names = "step", "loss", "user_loss", "skipped", "eval_loss"
        return models.loss(config, params, batch)[0], {name: torch.tensor(70.0 + n) for n, name in enumerate(names)}

    plain, row = (runtime.train(settings(steps=1, eval_split=2), loss).metrics for loss in (models.loss, with_clashes))
    assert [row[name] for name in ("step", "loss", "eval_loss")] == [1, plain["loss"], plain["eval_loss"]]
    renamed = "user_step", "user_user_loss", "user_loss", "user_skipped", "user_eval_loss", "eval_user_step"
    assert [row[name] for name in renamed] == [70, 71, 72, 73, 74, 70]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"precision": "lean", "optimizer": "muon"}])
def test_frozen_leaves_keep_their_bits_and_have_no_state(settings, dense, options):
    result = runtime.train(settings(freeze="embed,layers.0,*.mlp.down", weight_decay=0.5, **options))
    before, after = leaves(dense), leaves(result.folder)
    frozen = {path for path in before if path.startswith(("embed.", "layers.0.")) or ".mlp.down." in path}
    assert {path for path in before if torch.equal(before[path], after[path])} == frozen
    saved = F.tree.paths(runtime.load_state(result.out / "checkpoints/step-3"))
    assert any(".layers.1.attention." in key for key in saved if key.startswith("optimizer."))
    assert [key for key in saved if re.search(r"\.embed\.|\.layers\.0\.delta|\.mlp\.down\.", key)] == []
    assert_identical(leaves(result.out / "checkpoints/step-3"), after)


def test_a_frozen_part_of_an_adapter_is_saved_unchanged(settings, dense):
    run = settings(lora_rank=2, freeze="a", weight_decay=0.5, dtype="bfloat16")
    runtime.train(run, on_step=lambda metrics: True)
    result = runtime.train(dataclasses.replace(run, resume=True))
    initial = F.tree.paths(models.lora.init(runtime.load(dense).config, 2))
    trained = leaves(dense, adapter=result.folder)
    assert {path for path in initial if torch.equal(initial[path], trained[path])} == {
        path for path in initial if path.endswith(".a")
    }


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(settings, dense, texts):
    result = runtime.train(settings(optimizer="muon", steps=1, warmup=0, clip=0, weight_decay=0.1, mtp_depth=0))
    model, batch = runtime.load(dense), next(runtime.batches(texts, BYTES, rows=2, length=40))
    options = models.LossOptions(mtp_depth=0)
    _, grads = F.value_and_grad(lambda params: models.loss(model.config, params, batch, options=options)[0])(
        model.params
    )
    before, after, grads = F.tree.paths(model.params), leaves(result.folder), F.tree.paths(grads)

    def muon(weight, grad):  # the first step, in float64
        x = grad.double() / grad.double().norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return -3e-3 * (0.2 * max(x.shape) ** 0.5 * x + 0.1 * weight).float()

    def adamw(decay, weight, grad):
        trained = weight.clone()
        trained.grad = grad
        torch.optim.AdamW([trained], lr=3e-3, weight_decay=decay).step()
        return trained - weight

    oracles = {"layers.0.mlp.down.weight": muon, "embed.weight": partial(adamw, 0.1), "norm": partial(adamw, 0)}
    for path, oracle in oracles.items():
        assert relative_error(after[path] - before[path], oracle(before[path], grads[path])) < 1e-3, path


def test_data_weights_set_the_share_of_each_source(settings, tmp_path):
    files = [tmp_path / "ones.jsonl", tmp_path / "twos.jsonl"]
    for token, file in enumerate(files, 1):
        file.write_text(f'{{"input_ids": {[token] * 8}}}\n' * 6)

    def share_of_ones(config, params, batch):
        return models.loss(config, params, batch)[0], {"ones": (batch.tokens == 1).sum() / 8}

    run = settings(data=files, data_weights="3,1", seq_len=8, batch=4, steps=4)
    runtime.train(run, share_of_ones, lambda metrics: metrics["step"] == 2)
    result = runtime.train(runtime.Settings(out=run.out, resume=True, device="cpu"), share_of_ones)
    assert logged(result.out, "ones") == [3] * 4 and result.settings.data_weights == (3, 1)


def test_flops_agree_with_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    config = models.preset("tiny", mtp_heads=0)
    config, batch = dataclasses.replace(config, blocks=((models.MLP,),) * 2), F.pack(random_documents(9, 8))
    cost = Cost.of(config, runtime.Settings())
    with FlopCounterMode(display=False) as counter:
        F.value_and_grad(lambda params: models.logits(config, params, batch).sum())(models.init(config))
    assert cost.mixing(batch.context) + 17 * cost.scored == counter.get_total_flops()
    # 6 attention layers, 8 heads of 256, two products forward and four backward, over half of the square
    big = Cost.of(models.preset("qwen3.5-0.8b"), runtime.Settings())
    assert big.pair == {0: 6 * 8 * 256 * 2 * 6}


def test_tensorboard_gets_the_metrics(settings):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = runtime.train(settings(tensorboard=True, peak_tflops=2))
    assert result.metrics["mfu"] == pytest.approx(result.metrics["tflops"] / 2)
    board = events.EventAccumulator(str(result.out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == logged(result.out, "loss")
    assert [event.step for event in board.Scalars("mtp_ce/1")] == [1, 2, 3]


@pytest.mark.parametrize("spread", [0.0, 0.3, 1.0, 4.0])
def test_the_acceptance_that_a_loss_implies_is_a_close_lower_bound(spread):
    logits, noise = torch.randn(2, 500, 30, generator=torch.Generator().manual_seed(0))
    p, q = logits.softmax(-1), (logits + spread * noise).softmax(-1)
    ce, draft_ce = (-(p * model.log()).sum(-1).mean() for model in (p, q))
    row = Reading(1, {"ce": ce, "mtp_ce": draft_ce[None]}, Moment(torch.device("cpu")), 1, 0.0, None).wait()
    accepted = torch.minimum(p, q).sum(-1).mean().item()
    assert accepted - 0.25 < row["mtp_implied_acceptance"][0] <= accepted + 1e-6


def test_a_bidirectional_model_is_not_run_causally_in_silence(settings, dense, tmp_path, caplog):
    model = runtime.load(dense)
    both_ways = dataclasses.replace(model.config, bidirectional_prompt=True)
    runtime.save(dataclasses.replace(model, config=both_ways), tmp_path / "instant")
    say_once.cache_clear()
    runtime.train(settings(model=tmp_path / "instant", steps=1))
    assert "runs it causally" in caplog.text
