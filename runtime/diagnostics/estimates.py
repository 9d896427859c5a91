"""The memory and traffic of one rank of a training run, from shapes alone; and the meshes that would fit.

Weights, gradients and optimizer state come from the placements that a real run uses. Activations are those that the
fused operators keep; the reference operators keep several times as much. Encoders' activations are not counted, nor is
the cache of a sampler, which shrinks to the memory that is free. Traffic is that of one update, without any sampling or
scoring before it.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ... import functional as F
from ... import models
from ...functional.core.context import CHUNK
from ...functional.optim.muon import is_hidden_matrix
from ...functional.optim.step_info import NPU_NORM_BYTES
from ...models.projections import projections
from ...parallel.comm.layout import Layout, divisors
from ...parallel.sharding.gathering import unit_of
from ...parallel.sharding.placement import SPLIT_AXES, Placement, check
from ..checkpoint import Source, describe
from ..settings import Resolved
from ..training.trainable import adapter_spec, compute_dtype, trained_leaves
from ..training.worker import config_with_heads, schedule_of

USABLE = 0.9  # of a device's memory; the rest is for its runtime, communication buffers and fragmentation
LOGIT_BYTES = 2 << 30  # the most that the fused loss holds at once
LARGEST_TP, LARGEST_EP = 8, 16  # in suggestions: both talk in every layer, so they should stay within a host or two


class _Leaf(NamedTuple):
    path: str
    param: F.Param
    itemsize: int
    trains: bool


class _Unit(NamedTuple):
    """A rank's part of a layer, the embedding, the LM head or an encoder. Sizes are the bytes of one copy."""

    name: str
    copies: int  # the layers of this kind
    weights: float
    state: float  # the optimizer's
    gathered: float  # the sharded leaves, whole
    shard_grads: float  # in their weights' dtype
    whole_grads: float  # those of the sharded leaves, before they are scattered
    shard_sums: float  # the same two in float32
    whole_sums: float
    unsharded_sums: float
    gathering: float  # sent in one gather
    scattering: float  # sent in one reduce-scatter
    summing: float  # sent in the all-reduce over replicas


@dataclass(frozen=True)
class Estimate:
    """`memory` is what the fullest rank holds at the step's peak, and `traffic` what it sends in a step, in bytes."""

    layout: Layout
    settings: Resolved
    memory: dict[str, float]
    traffic: dict[str, float]

    @property
    def peak(self) -> float:
        return sum(self.memory.values())

    @property
    def step_tokens(self) -> int:
        return _tokens(self.settings) * self.settings.accumulate * self.layout.data.size

    def fits(self, device_bytes: float) -> bool:
        return self.peak <= USABLE * device_bytes


def _tokens(settings: Resolved) -> int:
    """The most tokens in a micro-batch. `--batch` counts rows, preference pairs, or groups of sampled answers."""
    return settings.batch * settings.seq_len * (2 if settings.preference_loss else settings.group or 1)


def _on_npu(settings: Resolved) -> bool:
    return str(settings.device).startswith("npu")


def _quantizes(settings: Resolved) -> bool:
    """Whether `--dtype float8` holds frozen weights in FP8. An NPU expands them."""
    return settings.dtype == "float8" and not _on_npu(settings)


def _teacher_bytes(settings: Resolved) -> int:
    """Each rank holds the teacher whole, without its MTP heads."""
    if settings.teacher is None:
        return 0
    config = describe(settings.teacher, weights=False).config.with_mtp_heads(0)
    spec = models.fp8.spec(config, models.fp8.chosen_on_loading(config) if _quantizes(settings) else ())
    dtype = compute_dtype(settings)
    return sum(math.prod(param.shape) * (param.dtype or dtype).itemsize for param in F.tree.leaves(spec))


class Estimator:
    """For one model and one kind of training. `settings` have their defaults filled in."""

    def __init__(self, source: Source, settings: Resolved) -> None:
        self.on_npu = _on_npu(settings)
        if self.on_npu and settings.matmul:
            raise F.InputError("--matmul float8 needs an NVIDIA GPU, and the plan is for an NPU. Leave it out.")
        self.config = config_with_heads(source.config, settings)
        self.settings = settings
        self.itemsize = compute_dtype(settings).itemsize
        self.depth = settings.mtp_depth
        self._is_fp8 = source.fp8
        self._teacher_bytes = _teacher_bytes(settings)
        self.adapter = adapter_spec(source.config, settings)
        self._trained = trained_leaves(source.config, settings, self.adapter)
        by_unit: dict[str, list[_Leaf]] = {}
        for leaf in self._leaves():
            by_unit.setdefault(unit_of(leaf.path, leaf.param), []).append(leaf)
        # Layers of one kind are worked out once, which keeps a search over hundreds of meshes quick.
        firsts: dict[object, str] = {}
        self.counts = Counter(
            firsts.setdefault((name.partition(".")[0], *((leaf.param.shape, *leaf[2:]) for leaf in unit)), name)
            for name, unit in by_unit.items()
        )
        self.leaves = {name: by_unit[name] for name in self.counts}
        self.trainable = sum(math.prod(leaf.param.shape) for unit in by_unit.values() for leaf in unit if leaf.trains)
        self.adapts_experts = any(".experts." in path for path in F.tree.paths(self.adapter))
        layers = {layer for block in (*self.config.blocks, *self.config.mtp_blocks) for layer in block}
        self.projections = {layer: self._matrices(layer) for layer in layers}
        schedule_of(settings).check({leaf.path: leaf.param for unit in by_unit.values() for leaf in unit})

    def _matrices(self, layer: models.Layer) -> list[F.Param]:
        """The weights of its projections. A user's layer may also call a vector `weight`, as a norm's gain."""
        weights = (held["weight"] for held in projections(layer.spec(self.config.for_layer(layer))).values())
        return [weight for weight in weights if len(weight.shape) > 1]

    def _leaves(self) -> Iterator[_Leaf]:
        candidates: set[str] = set()
        if _quantizes(self.settings) or self.settings.matmul:
            only_wide = self.settings.dtype != "float8" and not self._is_fp8
            candidates = models.fp8.chosen_on_loading(self.config, only_wide)
        quantized = {path for path in candidates if f"{path}.weight" not in self._trained}
        spec = F.tree.merge(models.fp8.spec(self.config, quantized), self.adapter)
        for path, param in F.tree.paths({**spec, "mtp": spec.get("mtp", [])[: self.depth]}).items():
            yield _Leaf(path, param, param.dtype.itemsize if param.dtype else self.itemsize, path in self._trained)

    def _unit(self, name: str, layout: Layout) -> _Unit:
        totals: Counter[str] = Counter()
        for path, param, itemsize, trains in self.leaves[name]:
            place = Placement(param, layout, 0)
            shard, ranks = math.prod(place.shape), place.shards.size if place.shards else 1
            whole = math.prod(place.local_shape) if ranks > 1 else 0
            totals.update(weights=shard * itemsize, gathered=whole * itemsize, gathering=shard * itemsize * (ranks - 1))
            if trains:
                sent = shard * (4 if self.settings.reduce_in_float32 else itemsize)
                totals.update(
                    state=shard * self._state_bytes(path, param, itemsize),
                    shard_grads=shard * itemsize,
                    whole_grads=whole * itemsize,
                    shard_sums=shard * 4,
                    unsharded_sums=shard * 4 * (not whole),
                    whole_sums=whole * 4,
                    scattering=sent * (ranks - 1),
                    summing=2 * sent * (place.replicas.size - 1) // place.replicas.size,
                )
        return _Unit(name, self.counts[name], *(totals[field] for field in _Unit._fields[2:]))

    def _state_bytes(self, path: str, param: F.Param, itemsize: int) -> int:
        """The optimizer's bytes for each value of a leaf: its moments, and in mixed precision a master copy."""
        moments = 1 if self.settings.optimizer == "muon" and is_hidden_matrix(path, param) else 2
        if itemsize == 4:
            return 4 * moments
        return 2 * moments if self.settings.precision == "lean" else 4 * moments + 4

    def estimate(self, layout: Layout) -> Estimate:
        return self._estimates(layout, [self.settings])[0]

    def _estimates(self, layout: Layout, variants: list[Resolved]) -> list[Estimate]:
        check(layout, {leaf.path: leaf.param for unit in self.leaves.values() for leaf in unit})
        units = [self._unit(name, layout) for name in self.leaves]
        return [
            Estimate(layout, settings, self._memory(layout, settings, units), self._traffic(layout, settings, units))
            for settings in variants
        ]

    def _memory(self, layout: Layout, settings: Resolved, units: list[_Unit]) -> dict[str, float]:
        schedule, accumulates = schedule_of(settings), settings.accumulate > 1
        layers, outer = [unit for unit in units if "." in unit.name], [unit for unit in units if "." not in unit.name]
        head = next(unit for unit in outer if unit.name == ("embed" if self.config.tied_head else "head"))
        kept = [unit for unit in layers if unit.name.partition(".")[0] in schedule.keep]
        resident = _total("gathered", [*kept, *(unit for unit in outer if unit.name not in schedule.release)])
        layer = max((unit.gathered for unit in layers if unit not in kept), default=0)
        in_flight = 2 * max(unit.whole_grads for unit in layers)  # a layer's, and its packed copy

        held = ("shard_sums",) if schedule.lean else ("whole_sums", "unsharded_sums")
        sums = sum(_total(field, units) for field in held) if accumulates else 0
        head_grad = head.whole_grads or head.shard_grads
        outer_grads = sum(unit.whole_grads for unit in outer) + 2 * head_grad * self.config.tied_head
        saved, working = self._activations(layout, settings)
        in_flight_batches = 2 if schedule.interleave else 1
        # Each head's loss finds its gradient in the forward, in float32, and keeps it until the backward.
        logits = min(LOGIT_BYTES, _tokens(settings) / layout.batch.size * self.config.vocab_size * self.itemsize)
        loss = (
            logits * (settings.objective != "decision")
            + head_grad / self.itemsize * 4 * (1 + self.depth) * in_flight_batches
        )
        fresh = 0 if accumulates and layout.ranks > 1 else _total("shard_grads", units)
        # Gradients, gathered weights, activations and the loss: at the loss, and as the backward starts and ends.
        phases = [
            (
                sums + head_grad,
                layer + head.gathered * (head.name in schedule.release),
                saved * in_flight_batches,
                loss,
            ),
            (sums + head_grad + in_flight, 2 * layer, (saved + working) * in_flight_batches, 0),
            (sums + fresh + outer_grads + in_flight, 2 * layer, working * in_flight_batches, 0),
        ]
        if self.on_npu and self.itemsize < 4:  # the gradient's norm is taken from float32 copies, a piece at a time
            phases.append((sums + fresh + min(NPU_NORM_BYTES, max(unit.shard_sums for unit in units)), 0, 0, 0))
        if settings.max_new_tokens:  # to sample, a rank gathers all layers at once
            phases.append((0, _total("gathered", units) - resident, 0, 0))
        gradients, gathered, activations, loss = max(phases, key=sum)
        weights = _total("weights", units) + self._teacher_bytes
        if settings.policy_loss and settings.beta and not settings.lora_rank:
            weights += _total("shard_grads", units)  # GRPO's reference model is a copy of the leaves that train
        return {
            "weights": weights,
            "optimizer": _total("state", units),
            "gradients": gradients,
            "gathered_weights": resident + gathered,
            "activations": activations,
            "loss": loss,
        }

    def _activations(self, layout: Layout, settings: Resolved) -> tuple[float, float]:
        """What the forward leaves for the backward, and what one layer needs besides while it runs."""
        config, tokens = self.config, math.ceil(_tokens(settings) / layout.sp)
        hidden, blocks = config.hidden_size, [*config.blocks, *config.mtp_blocks[:1] * self.depth]
        features = {layer: self._layer_features(layer, layout) for layer in self.projections}
        kept = [sum(features[layer] for layer in block) for block in blocks]
        backbone = 0 if settings.mtp_only else len(config.blocks)
        saved = hidden * backbone if settings.remat else sum(kept[:backbone])
        saved += hidden * (1 + self.depth) * (3 + layout.sp)  # the final states, and all ranks' for the loss
        working = max(kept) * (2 if settings.remat or settings.mtp_only else 1) + 2 * config.experts_per_token * hidden
        return saved * tokens * self.itemsize, working * tokens * self.itemsize

    def _layer_features(self, layer: models.Layer, layout: Layout) -> float:
        """The numbers that a layer keeps for each token: its input twice, and the results of its wide projections."""
        config, tp = self.config.for_layer(layer), layout.tp
        wide = [weight for weight in self.projections[layer] if weight.axes[-2] in SPLIT_AXES]
        features: float = sum(w.shape[-2] * (config.experts_per_token if "experts" in w.axes else 1) for w in wide)
        if layer.apply == models.DELTA_NET.apply:
            features += config.delta_value_heads * (
                config.delta_value_dim * (2 if layout.batch.size > 1 else 1) + CHUNK
            )
        elif layer.apply == models.ATTENTION.apply:
            features += ((3 if layout.batch.size > 1 else 2) * config.heads + config.kv_heads) * config.head_dim
        elif layer.apply == models.MOE.apply:
            features += tp * (config.hidden_size + config.experts * 12 / self.itemsize)
            if layout.ep > 1 or self.adapts_experts or self.on_npu:
                features += config.experts_per_token * (tp * config.hidden_size + config.expert_size)
        if self.on_npu:  # CUDA recomputes the last projection's input and the convolution, but Ascend keeps them
            features += sum(
                w.shape[-1] for w in self.projections[layer] if w.axes[-1] in SPLIT_AXES and len(w.shape) == 2
            )
            if layer.apply == models.DELTA_NET.apply:
                features += 2 * config.delta_key_heads * config.delta_key_dim
                features += config.delta_value_heads * config.delta_value_dim
        return 2 * config.hidden_size + features / tp

    def _traffic(self, layout: Layout, settings: Resolved, units: list[_Unit]) -> dict[str, float]:
        config, schedule, accumulate = self.config, schedule_of(settings), settings.accumulate
        rounds = math.ceil(accumulate / (2 if schedule.interleave else 1))

        def gathers(unit: _Unit) -> int:
            if "." in unit.name:
                stack = unit.name.partition(".")[0]
                directions = 1 if settings.mtp_only and stack == "layers" else 2
                return 1 if stack in schedule.keep else directions * rounds
            uses = 1 + (unit.name == "embed") * (bool(self.depth) + config.tied_head)
            return accumulate * uses if unit.name in schedule.release else 1

        # The backward starts with the last layer, which is then still gathered.
        last_stack = "mtp" if self.depth else "layers"
        last = [unit for unit in units if unit.name.startswith(f"{last_stack}.")][-1]
        spared = 0 if last_stack in schedule.keep else rounds * last.gathering

        passes: Counter[models.Layer] = Counter()
        for block in config.blocks:
            passes.update(dict.fromkeys(block, 1 if settings.mtp_only else 3 if settings.remat else 2))
        for block in config.mtp_blocks[:1] * self.depth:
            passes.update(dict.fromkeys(block, 3))
        by_head = sum(
            count * size
            for layer, count in passes.items()
            for weight in self.projections[layer]
            for axis, size in zip(weight.axes, weight.shape, strict=True)
            if axis == "heads"
        )
        per_feature = _tokens(settings) * accumulate / layout.sp * self.itemsize
        stream = per_feature * config.hidden_size
        routers = sum(count for layer, count in passes.items() if layer.apply == models.MOE.apply)
        return {
            "weights": sum(unit.copies * unit.gathering * gathers(unit) for unit in units) - spared,
            "gradients": _total("scattering", units) * (rounds if schedule.lean else 1) + _total("summing", units),
            "sp": (per_feature * by_head / layout.batch.size + 2 * (1 + self.depth) * stream) * (layout.sp - 1),
            "tp": 2 * (passes.total() + routers) * stream * (1 - 1 / layout.tp),
            "ep": 2 * routers * config.experts_per_token * stream * (1 - 1 / layout.ep),
        }

    def alternatives(self, devices: int) -> list[Estimate]:
        """Every mesh of `devices` ranks that can cut the model, with and without the options that save memory."""
        variants, found = [self.settings], []
        if self.settings.accumulate > 1 and self.settings.sync == "step":
            variants.append(dataclasses.replace(self.settings, sync="micro-step"))
        if not self.settings.remat:
            variants += [dataclasses.replace(variant, remat=True) for variant in variants]
        for fsdp, sp, tp in product(divisors(devices), repeat=3):
            if (
                devices % (fsdp * sp * tp)
                or tp > LARGEST_TP
                or sp * tp > max(1, self.config.heads, self.config.delta_value_heads)
            ):
                continue
            grid = Layout(devices // (fsdp * sp * tp), fsdp, sp, tp)
            for ep in (size for size in grid.expert_sizes() if size <= min(LARGEST_EP, self.config.experts or 1)):
                with suppress(F.InputError):
                    found += self._estimates(dataclasses.replace(grid, ep=ep), variants)
        return found

    def suggest(self, devices: int, device_bytes: float) -> Estimate:
        """The cheapest mesh that fits; or if none does, the one that needs the least memory."""
        options = self.alternatives(devices)
        if fitting := [option for option in options if option.fits(device_bytes)]:
            return min(fitting, key=_cost)
        return min(options, key=lambda option: option.peak)


def _cost(estimate: Estimate) -> float:
    """Bytes sent for each token trained. Activations count double, as compute waits for them; remat adds a third."""
    weighted = sum(size * (2 if kind in ("sp", "tp", "ep") else 1) for kind, size in estimate.traffic.items())
    return (weighted + 1) / estimate.step_tokens * (4 / 3 if estimate.settings.remat else 1)


def _total(field: str, units: list[_Unit]) -> float:
    return sum(unit.copies * getattr(unit, field) for unit in units)
