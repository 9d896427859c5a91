"""Real gloo ranks against one process that takes the whole batch at once."""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel
from deltafold.parallel import Schedule
from support.ranks import on_ranks, run_on
from support.sharding_cases import assert_same, model, packed, perturbed, short_model

RELEASED = ("embed", "head")


def objective(config, mtp_loss):
    options = models.LossOptions(
        mtp_depth=2, mtp_loss=mtp_loss, mtp_weight=0.5, balance_weight=0.1, router_z_weight=0.01
    )
    return partial(models.loss, config, options=options)


def two_steps(params, grad_fn, norm, whole):
    optimizer = F.chain(F.clip_by_global_norm(0.5, norm=norm), F.adamw(1e-3, eps=1e-4))
    state, seen = optimizer.init(params), {}
    for step in range(2):
        (loss, metrics), grads = grad_fn(params, packed(seed=step))
        params, state, stats = F.step(optimizer, params, grads, state, donate=True)
        seen[step] = {"loss": loss, "grad_norm": stats["grad_norm"], **metrics}
    return seen, whole(grads), whole(params)


@cache
def alone(name, mtp_loss, dtype=torch.float64):
    config, params = model(name, dtype)
    return two_steps(params, F.value_and_grad(objective(config, mtp_loss), has_aux=True), F.global_norm, lambda x: x)


def on_mesh(name, mtp_loss, axes, accumulate, remat, schedule, dtype=torch.float64):
    config, params = model(name, dtype)
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        grad_fn = parallel.value_and_grad(objective(config, mtp_loss), plan, True, schedule)

        def sharded(params, batch):
            return grad_fn(params, parallel.split(plan, batch, accumulate), run=F.Run(remat=remat))

        return two_steps(parallel.shard(plan, params), sharded, plan.norm, partial(parallel.gather, plan))


CASES = [
    *(
        (2, name, "ce", f"{axis}=2", 1, False, {})
        for name in ("tiny", "tiny-moe")
        for axis in ("dp", "fsdp", "sp", "tp")
    ),
    (2, "tiny-moe", "ce", "ep=2", 1, False, {}),
    (1, "tiny", "ce", "fsdp=1", 2, True, {}),
    (2, "tiny", "ce", "fsdp=2", 4, True, {"release": ("embed",), "keep": ("mtp",)}),
    (4, "tiny", "ce", "dp=2,fsdp=2", 2, False, {"lean": True}),
    (4, "tiny", "tv", "sp=2,tp=2", 1, True, {}),
    (4, "tiny", "ce", "tp=4", 1, False, {}),  # more ranks than KV heads
    (4, "tiny-moe", "tv", "fsdp=2,sp=2,ep=4", 2, False, {"release": RELEASED, "lean": True}),
    (4, "tiny-moe", "ce", "fsdp=2,tp=2,ep=2", 1, True, {}),
    (4, "tiny-moe", "ce", "dp=2,fsdp=2,ep=2", 2, False, {}),
    (2, "tiny-moe", "tv", "ep=2", 4, False, {"interleave": True}),  # one micro-batch is all padding
    (4, "tiny-moe", "tv", "fsdp=4,ep=2", 2, True, {"interleave": True, "release": RELEASED}),
]


@pytest.mark.parametrize(("ranks", "name", "mtp_loss", "axes", "accumulate", "remat", "schedule"), CASES, ids=str)
def test_two_steps_equal_one_process(ranks, name, mtp_loss, axes, accumulate, remat, schedule):
    """In float64, where rounding can hide nothing: losses, metrics, gradient norms, gradients and final weights."""
    results = run_on(ranks, on_mesh, name, mtp_loss, axes, accumulate, remat, Schedule(**schedule))
    assert_same(results, alone(name, mtp_loss), 1e-11)


@pytest.mark.parametrize(("name", "axes"), [("tiny", "fsdp=2,tp=2"), ("tiny-moe", "fsdp=2,sp=2,ep=2")])
def test_in_float32_a_mesh_rounds_no_worse_than_one_process(name, axes):
    def errors(results):
        pairs = zip(results, alone(name, "ce"), strict=True)
        return torch.stack([F.global_norm(F.tree.map(torch.sub, *pair)) for pair in pairs])

    sharded = run_on(4, on_mesh, name, "ce", axes, 1, False, Schedule(), torch.float32)
    assert (errors(sharded) < 3 * errors(alone(name, "ce", torch.float32))).all()


def check_gradients(axes, config, trainable, frozen, batch, accumulate=1, run=F.Run(), specs=(), loss=None):
    loss = loss or objective(config, "ce")
    expected = F.value_and_grad(lambda own: loss(F.tree.merge(frozen, own), batch, run=run), has_aux=True)(trainable)
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        plan.include(specs)
        values, grads = parallel.value_and_grad(loss, plan, has_aux=True)(
            parallel.shard(plan, trainable),
            parallel.split(plan, batch, accumulate),
            frozen=parallel.shard(plan, frozen),
            run=run,
        )
        assert_same([values, plan.norm(grads)], [expected[0], F.global_norm(expected[1])], 2e-6)
        assert_same(grads := parallel.gather(plan, grads), expected[1])
    return grads


@on_ranks(3)
def test_shards_may_be_short_or_empty():
    config, params = short_model("tiny-moe")
    spec = models.lora.spec(config, rank=4)  # 4 rows over 3 ranks: 2, 2 and none
    params = models.lora.attach(params, perturbed(F.init(spec)))
    check_gradients("fsdp=3", config, params, {}, packed([[9], [4, 5], [8]], 9), specs=spec)


@pytest.mark.parametrize("target", ["gate_proj", "up_proj"])
@on_ranks(2)
def test_an_adapter_of_other_sizes_is_refused(target):
    config, params = short_model("tiny")
    spec = models.lora.spec(replace(config, mlp_size=config.mlp_size // 2), rank=4, targets=target)
    with parallel.mesh("tp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.lora.attach(models.spec(config), spec))
        shards = parallel.shard(plan, models.lora.attach(params, F.init(spec)))
        grad_fn = parallel.value_and_grad(partial(models.loss, config), plan, has_aux=True)
        with pytest.raises(F.InputError, match="was made for another model"):
            grad_fn(shards, parallel.split(plan, packed([[9]], 9)))


@pytest.mark.parametrize("axes", ["fsdp=2,sp=2", "sp=2,tp=2", "tp=4"])
@on_ranks(4)
def test_lora_with_dropout_on_an_fp8_base(axes):
    config, params = short_model("tiny")
    spec = models.lora.spec(config, rank=4, dropout=0.3)
    base, batch = models.fp8.quantize(config, params), packed([[9, 6], [13]], 15)
    check_gradients(axes, config, perturbed(F.init(spec)), base, batch, run=F.Run(key=7, remat=True), specs=spec)


@on_ranks(4)
def test_lora_on_routed_experts():
    config, params = short_model("tiny-moe")
    spec = models.lora.spec(config, rank=2, targets=["experts", "all-linear"])
    check_gradients("tp=2,ep=2", config, perturbed(F.init(spec)), params, packed([[9, 6], [13]], 15), specs=spec)


@on_ranks(2)
def test_training_the_prediction_head_alone():
    config, params = short_model("tiny")
    heads, rest = F.tree.partition(lambda path, _: path.startswith("mtp."), params)
    check_gradients("fsdp=2", config, heads, rest, packed([[9, 6], [13]], 15))


@on_ranks(2)
def test_rows_of_very_unequal_weight_add_up_to_one_mean():
    config, params = short_model("tiny-moe")
    generator = torch.Generator().manual_seed(0)
    batch = F.pack_rows([[torch.randint(256, (targets + 1,), generator=generator)] for targets in (2, 5, 40, 200)], 201)
    check_gradients("dp=2", config, params, {}, batch, accumulate=2)

    def balance(params, batch, run, pooled=False):
        options = models.LossOptions(balance_pooled=pooled)
        return models.loss(config, params, batch, options=options, run=run)[1]["balance"], {}

    routers, rest = F.tree.partition(lambda path, _: ".router." in path, params)
    grads = check_gradients("fsdp=2", config, routers, rest, batch, accumulate=2, loss=balance)
    assert all(grad.abs().max() > 0 for grad in F.tree.leaves(grads))
    check_gradients("fsdp=2", config, routers, rest, packed([[9, 6], [4]], 15), loss=partial(balance, pooled=True))


@pytest.mark.parametrize("remat", [False, True])
@on_ranks(2)
def test_a_rank_whose_experts_get_no_tokens(remat):
    config, params = short_model("tiny-moe")
    for block in (*params["layers"], params["mtp"][0]["block"]):
        # Experts 0 to 3 score x, -x, y and -y, so two of them always beat the other rank's zeros.
        x, y = block["moe"]["router"]["weight"][:2]
        block["moe"]["router"]["weight"] = torch.cat([torch.stack([x, -x, y, -y]), torch.zeros(4, len(x))])
    grads = check_gradients("ep=2", config, params, {}, packed([[9, 6], [13]], 15), run=F.Run(remat=remat))
    by_expert = grads["layers"][0]["moe"]["experts"]["down"]["weight"].abs().amax((1, 2))
    assert by_expert[:4].min() > 0 == by_expert[4:].max()


@on_ranks(2)
def test_split_sequences_keep_drafts_inside_their_documents():
    config, params = short_model("tiny")
    documents = [list(range(10, 21)), list(range(100, 108))]  # the second starts one token after the ranks' border
    loss = objective(config, "ce")
    sums = [loss(params, F.pack([ids]))[1]["mtp_ce"] * torch.tensor([len(ids) - 2, len(ids) - 3]) for ids in documents]
    with parallel.mesh("sp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        for length in 19, 20, 23, 44:  # at 44, the second rank has only padding
            _, metrics = parallel.apply(loss, plan)(parallel.shard(plan, params), F.pack(documents, length))
            assert_same(metrics["mtp_ce"] * torch.tensor([15, 13]), sum(sums), 2e-6)


@pytest.mark.parametrize(("name", "axes"), [("tiny", "tp=4"), ("tiny-moe", "tp=2,ep=2"), ("tiny", "sp=4")])
@on_ranks(4)
def test_joined_weights_are_cut_by_head(name, axes):
    (config, params), batch = short_model(name), packed([[9, 6]], 17)
    logits, logprobs = models.logits(config, params, batch), models.token_logprobs(config, params, batch)
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        shards = parallel.shard(plan, params)
        assert_same(parallel.apply(partial(models.logits, config), plan)(shards, batch), logits)

        local, run = plan.local(shards)
        head = local["embed" if config.tied_head else "head"]
        assert len(head["weight"]) == config.vocab_size // mesh.layout.tp
        assert_same(F.linear(head, models.hidden(config, local, batch, run=run)), logits)
        assert_same(models.token_logprobs(config, local, batch, run=run), logprobs)


@on_ranks(4)
def test_a_loss_of_the_users_own_with_two_passes():
    config, params = short_model("tiny")

    def preference(params, batch, run):
        logprobs = models.token_logprobs(config, params, batch, run=run)
        states = models.hidden(config, params, batch, run=run)
        return -torch.nn.functional.logsigmoid(logprobs.mean(1)).sum() + states[..., 0].square().sum(), {}

    check_gradients("sp=2,tp=2", config, params, {}, packed([[9, 6], [13]], 15), accumulate=2, loss=preference)


@on_ranks(4)
def test_a_model_of_the_users_own():
    def dense(rows, columns, *axes):
        return {"weight": F.Param((rows, columns), axes), "bias": F.Param((rows,), axes[:1])}

    layer = {
        "up": dense(12, 6, "mlp", "embed"),
        "down": dense(6, 12, "embed", "mlp"),
        "gain": F.Param((6, 6), (None,) * 2),
    }
    spec = {"first": dense(6, 3, "embed", None), "stack": [layer] * 3, "common": [layer], "unused": [layer]}

    def block(own, carry, common):
        x = carry[0] + F.linear(own["down"], F.linear(own["up"], carry[0]).tanh()) @ common["gain"] + carry[1]
        return x, own["gain"][0]  # a view of a weight, which must outlive its layer

    def loss(params, rows, run):
        carry = F.linear(params["first"], rows), torch.zeros(6)
        x, last = F.scan(block, carry, params["stack"], params["common"][0], run=run)
        return (x * last).square().sum()

    params, rows = F.tree.map(lambda x: 20 * x, F.init(spec)), torch.randn(4, 5, 3, generator=torch.manual_seed(0))
    expected = F.value_and_grad(loss)(params, rows, F.Run())
    for axes in "fsdp=2,tp=2", "fsdp=2,sp=2":
        with parallel.mesh(axes, "cpu") as mesh:
            plan = parallel.plan(mesh, spec)
            value, grads = parallel.value_and_grad(loss, plan)(
                parallel.shard(plan, params), parallel.split(plan, [*rows])
            )
            assert_same((value, parallel.gather(plan, grads)), expected)


def projection(shape, axes, *parts):
    """With a bias."""
    return {"weight": F.Param(shape, axes, F.normal(0.2), parts=parts), "bias": F.Param(shape[:1], axes[:1])}


def one_layer(spec, apply):
    config = models.Config(vocab_size=256, hidden_size=8, blocks=((models.Layer("own", lambda _: spec, apply),),))
    return config, perturbed(models.init(config))


@on_ranks(4)
def test_a_bias_is_cut_with_its_joined_weight_and_projections_may_lie_anywhere():
    qkv = projection((32, 8), ("heads", "embed"), F.Part("q", 16, 4), F.Part("k", 8, 2), F.Part("v", 8, 2))
    spec = {**qkv, "rest": (projection((8, 16), ("embed", "heads")),)}

    def attention(config, params, x, context, run):
        heads = F.linear(params, x, run=run).unflatten(-1, (-1, 4))
        q, k, v = heads.split([run.exchange.heads(count) for count in (4, 2, 2)], -2)
        return F.linear(params["rest"][0], F.attention(q, k, v, context, run=run).flatten(2), run=run)

    config, params = one_layer(spec, attention)
    for axes in "tp=4", "sp=2,tp=2":
        check_gradients(axes, config, params, {}, packed([[9, 6]], 15), loss=partial(models.loss, config))


@on_ranks(2)
def test_a_cut_weight_that_is_multiplied_by_hand_is_refused():
    def by_hand(params, x):
        return F.linear(params["up"], x) @ params["down"]["weight"].T

    mlp = {"up": projection((4, 8), ("mlp", "embed")), "down": projection((8, 4), ("embed", "mlp"))}
    mixture = {"maps": {"weight": F.Param((2, 4, 8), ("experts", "mlp", "embed"))}}
    batch = packed([[5], [4]], 5)
    for axes, spec, apply, message in [
        ("tp=2", mlp, by_hand, r"'layers\.0\.own\.down\.weight'.*F\.linear"),
        ("tp=2", mixture, lambda own, x: x * own["maps"]["weight"].sum((0, 1)), "nothing added up"),
        ("ep=2", mixture, lambda own, x: x * own["maps"]["weight"].sum((0, 1)), "nothing sent tokens"),
    ]:
        config, params = one_layer(spec, lambda config, own, x, context, run, apply=apply: apply(own, x))
        with parallel.mesh(axes, "cpu") as mesh:
            plan, loss = parallel.plan(mesh, models.spec(config)), partial(models.loss, config)
            shards, parts = parallel.shard(plan, params), parallel.split(plan, batch)
            with pytest.raises(F.InputError, match=message):
                parallel.value_and_grad(loss, plan, True)(shards, parts, run=F.Run(remat=True))
            with pytest.raises(F.InputError, match=message):
                parallel.apply(loss, plan)(shards, parts[0])

    with parallel.mesh("tp=2", "cpu") as mesh:  # outside the layers, one that is not used is no mistake
        plan, rows = parallel.plan(mesh, mlp), [torch.ones(3, 8)]
        parallel.value_and_grad(lambda own, x, run: (x + own["down"]["bias"]).sum(), plan)(plan.init(mlp), rows)
        with pytest.raises(F.InputError, match=r"'down\.weight'.*F\.linear"):
            parallel.value_and_grad(lambda own, x, run: by_hand(own, x).sum(), plan)(plan.init(mlp), rows)


@pytest.mark.parametrize(("axes", "remat"), [("sp=4", False), ("sp=2,tp=2,ep=2", True)])
@on_ranks(4)
def test_layers_of_the_users_own_that_mix_tokens_without_heads(axes, remat):
    def running_sums(config, params, x, context, run):
        flat = models.MLP.apply(config, params, x, context, run).flatten(0, 1)
        return torch.cat([flat[start:end].cumsum(0) for start, end in pairwise(context.boundaries)]).view_as(x)

    sums, routed = models.Layer("sums", models.MLP.spec, running_sums), replace(models.MOE, per_token=False)
    config = replace(models.preset("tiny-moe", mlp_size=32), blocks=((sums, routed),), mtp_blocks=((sums,),))
    spec = models.lora.spec(config, rank=2, dropout=0.3)
    params = models.lora.attach(perturbed(models.init(config)), perturbed(F.init(spec)))
    check_gradients(axes, config, params, {}, packed([[9, 6], [13]], 15), run=F.Run(remat=remat, key=3), specs=spec)


@pytest.mark.parametrize("axes", ["sp=2", "tp=2"])
@on_ranks(2)
def test_one_bidirectional_question_for_two_ranks(axes):
    config, params = short_model("tiny")
    config = replace(config, blocks=config.blocks[::-1], bidirectional_prompt=True)
    params, targets = {**params, "layers": params["layers"][::-1]}, torch.tensor([[0.25, 0.75, -1.0]])
    loss = partial(models.candidate_loss, config, letters=torch.tensor([65, 66, 67]), targets=targets)
    check_gradients(axes, config, params, {}, packed([[9]], 9), loss=loss)
