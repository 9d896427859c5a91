"""What can be known without a GPU about its kernels: they compile, once, fit it, and address in 64 bits."""

import dataclasses
import pkgutil
import random
from importlib import import_module

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.backends.triton.gpus import HOPPER, SHARED_MEMORY
from deltafold.functional.ops import dropout, experts, fp8
from deltafold.functional.ops.sampling import Adjustments, Sampling
from deltafold.models.inference import cache as decoding
from deltafold.models.inference import speculative
from deltafold.models.inference.choosing import Chooser

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from support import gpu_compiler, offsets  # noqa: E402
from support.adapted import dropout_sample, feed_forward  # noqa: E402

MOST_SPILLED = 1024  # bytes a thread. At ten times that, the delta rule ran 28 times as long
RUN = F.Run("triton")
CONFIG = dataclasses.replace(models.preset("qwen3.5-4b"), blocks=((models.DELTA_NET, models.MLP),))
PARAMS = models.init(CONFIG, dtype=torch.bfloat16, device="meta")  # attention comes with the prediction head
ADAPTED = models.lora.attach(PARAMS, models.lora.init(CONFIG, device="meta"))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def train(lengths, row=None):
    """Gradients of a 4B-shaped model with a prediction head and LoRA, and the operators that it does not reach."""
    batch = F.pack([torch.zeros(length, dtype=torch.int64) for length in lengths], row, device="meta")
    options = models.LossOptions(mtp_loss="tv")
    _, grads = F.value_and_grad(lambda own: models.loss(CONFIG, own, batch, options=options, run=RUN)[0])(ADAPTED)

    tokens, picks = meta(sum(lengths), 4096), meta(sum(lengths), 8, dtype=torch.int64)
    dispatch = experts.Dispatch(picks.flatten(), picks, None)
    experts.combine(experts.permute(tokens, dispatch, run=RUN), dispatch, run=RUN)
    dropout.dropout(tokens, 0.1, sum(lengths), len(lengths), run=RUN)
    F.linear_logprobs(tokens, meta(CONFIG.vocab_size, 4096), picks[:, 0], run=RUN)
    F.linear_cross_entropy(
        tokens.requires_grad_(), meta(1024, 4096), picks[:, 0], meta(len(picks), dtype=torch.float32), run=RUN
    )
    network = {"weight": meta(7168, 1024).requires_grad_()}, {"weight": meta(1024, 3584).requires_grad_()}
    feed_forward(meta(len(picks), 1024), *network, run=RUN).sum().backward()
    dropped, (_, adapted) = dropout_sample((4096, 4096), 4096, 64, 1, torch.bfloat16, "meta")
    dropped(tokens, F.tree.map(torch.Tensor.requires_grad_, adapted), run=RUN).sum().backward()
    return grads


def update(grads):
    optimizer = F.master_weights(F.adamw(1e-3))
    F.step(optimizer, ADAPTED, grads, optimizer.init(ADAPTED), donate=True, run=RUN)
    fp8.dequantize(*fp8.quantize(meta(512, 2048, 4096)), torch.bfloat16, run=RUN)


def decode():
    run = decoding.for_decoding(RUN)
    cache = speculative.with_generation(CONFIG, PARAMS, models.init_cache(CONFIG, PARAMS, 1, 256, drafts=1), run)
    pieces, each = decoding.Pieces.of([[1] * 100], [0], [100]).to("meta"), meta(1, dtype=torch.float32)
    speculative.read_prompts(CONFIG, PARAMS, cache, pieces, pieces.slots, Chooser(run))
    sampling = Sampling(each.int(), each, each.long(), each, each)
    tables = meta(1, CONFIG.vocab_size, dtype=torch.int32), meta(1, 2, CONFIG.vocab_size // 32, dtype=torch.int32)
    chooser = Chooser(run, sampling, Adjustments(pieces.slots, each, each, each, *tables))
    speculative.advance(CONFIG, PARAMS, cache, pieces.slots, chooser)
    experts.route(meta(4, 256), 8, run=run)
    codes, scales = fp8.quantize(meta(9216, 2560))
    for dtype in torch.bfloat16, torch.float16:  # of which Hopper has a kernel of its own for the first
        F.linear({"weight": codes, "scale": scales}, meta(100, 2560, dtype=dtype), run=run)
    F.linear({"weight": meta(2560, 9216)}, meta(32, 9216), run=run)


def train_and_decode_experts():
    """The 35B-A3B's experts, in bfloat16 and in FP8."""
    config = dataclasses.replace(models.preset("qwen3.5-35b-a3b"), blocks=((models.MOE,),), mtp_blocks=())
    params, x = models.init(config, dtype=torch.bfloat16, device="meta")["layers"][0], meta(4096, 2048)
    dispatch = experts.Dispatch.of(meta(len(x), 8, dtype=torch.int64), config.experts)
    weights = F.tree.map(torch.Tensor.requires_grad_, next(iter(params.values()))["experts"])
    experts.routed_experts(x.requires_grad_(), weights, meta(len(x), 8), dispatch, run=RUN).sum().backward()
    codes, scales = fp8.quantize(meta(256, 1024, 2048))
    for held in {"weight": meta(256, 1024, 2048)}, {"weight": codes, "scale": scales}:
        experts.grouped_linear(meta(256, 2048), held, dispatch.counts, run=decoding.for_decoding(RUN))


def train_in_fp8():
    """LoRA on a base that is held in FP8, and a weight that trains."""
    config, run = dataclasses.replace(CONFIG, mtp_blocks=()), F.Run("triton", matmul="float8")
    params = models.init(config, dtype=torch.bfloat16, device="meta")
    base, batch = models.fp8.quantize(config, params, for_matmul=True), F.pack([[0] * 4099] * 2, device="meta")
    adapted = lambda adapter: models.hidden(config, models.lora.attach(base, adapter), batch, run=run).sum()  # noqa: E731
    F.value_and_grad(adapted)(models.lora.init(config, dtype=torch.bfloat16, device="meta"))
    x, weight = meta(1 << 19, 9216).requires_grad_(), meta(2560, 9216).requires_grad_()
    F.linear({"weight": weight}, x, run=run).sum().backward()
    held = dict(zip(("weight", "scale"), fp8.quantize(meta(9216, 9216)), strict=True))
    F.linear(held, x.detach(), run=decoding.for_decoding(run))


def entry_kernels():
    """The names of the CUDA back end's `triton.jit` functions that no other one calls."""
    folders = [import_module(f"deltafold.functional.backends.{name}.kernels") for name in ("cuda", "triton")]
    found = [module for folder in folders for module in pkgutil.iter_modules(folder.__path__, f"{folder.__name__}.")]
    modules = [import_module(module.name) for module in found]
    jitted = [value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)]
    called = {name for function in jitted for name in function.fn.__code__.co_names}
    return {function.__name__ for function in jitted if function.__module__.startswith("deltafold")} - called


@triton.jit
def fill_rows(X, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    tl.store(X + (row.to(tl.int64) * stride if WIDE else (row * stride).to(tl.int64)), 0.0)


def compile_everything():
    from deltafold.functional.backends.triton.launch import launch

    lengths = [4099] * 128 + [200]  # 32 heads of 128 channels then hold more than 2 ** 31 values
    with gpu_compiler.compiling() as planted:
        for wide in False, True:
            launch(fill_rows, (sum(lengths),), meta(1), 4096, WIDE=wide)
    assert [len(offsets.wrapping_addresses(kernel, 0)) for kernel in planted] == [1, 0]

    with gpu_compiler.compiling() as compiled:
        update(train(lengths))
        train_and_decode_experts()
        train_in_fp8()
        faults = {kernel.name: lines for kernel in compiled if (lines := offsets.wrapping_addresses(kernel, 1 << 20))}
        training = len(compiled)
        decode()
    norms = [kernel.constants["OVERLAP"] for kernel in compiled[training:] if kernel.name == "rms_norm_forward"]
    assert norms and all(norms)
    assert faults == {}, faults
    missed = entry_kernels() - {kernel.name for kernel in compiled}
    assert entry_kernels() and not missed, f"the workload never launches {missed}"


def fit_the_gpu(capability):
    with gpu_compiler.compiling(capability) as compiled:
        update(train([1000, 77]))
        train_and_decode_experts()
        decode()
        if capability == HOPPER:
            train_in_fp8()
    too_large = [(kernel.name, kernel.shared) for kernel in compiled if kernel.shared > SHARED_MEMORY[capability]]
    spilling = [(kernel.name, spilled) for kernel in compiled if (spilled := kernel.resources()[1]) > MOST_SPILLED]
    assert len(compiled) > 80 and not too_large and not spilling, (too_large, spilling)


def train_on_new_lengths():
    generator = random.Random(0)
    with gpu_compiler.compiling() as compiled:
        train([1000, 77])
        train([4097, 4097])  # whose logits take several chunks
        warm = len(compiled)
        for step in range(50):
            lengths = [generator.randint(3, 700) for _ in range(1 + step % 17)]
            train(*(([16 * step + 16], None), (lengths, None), (lengths, 1024))[step % 3])
    assert warm and not compiled[warm:], [(kernel.name, kernel.constants) for kernel in compiled[warm:]]


def test_every_kernel_compiles_and_no_address_wraps():
    gpu_compiler.call_without_interpreter(compile_everything)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_launch_fits_shared_memory_and_spills_few_registers(capability):
    gpu_compiler.call_without_interpreter(fit_the_gpu, capability)


def test_new_lengths_and_document_counts_compile_nothing_new():
    gpu_compiler.call_without_interpreter(train_on_new_lengths)
