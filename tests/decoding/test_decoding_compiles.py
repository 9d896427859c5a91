"""A round at the 27B's shapes compiles for an H100, and new lengths and batch sizes compile nothing new."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.ops.sampling import Sampling
from deltafold.models.inference import cache as decoding
from deltafold.models.inference import speculative
from deltafold.models.inference.choosing import Chooser


def rounds_and_prefills():
    from support.gpu_compiler import compiling

    config, run = models.preset("qwen3.5-27b", layers=4), decoding.for_decoding(F.Run("triton"))
    quantized = models.fp8.spec(config, ["layers.0.mlp.down"])
    params = F.init(quantized, dtype=torch.bfloat16, device="meta")

    def serve(lengths, capacity, prefills=True, padded=False):
        cache = models.init_cache(config, params, len(lengths), capacity, drafts=2)
        cache, slots = speculative.with_generation(config, params, cache, run), list(range(len(lengths)))
        pieces = decoding.Pieces.of([[1] * n for n in lengths], slots, lengths, padded).to("meta")
        each = pieces.slots
        if prefills:
            speculative.read_prompts(config, params, cache, pieces, each, Chooser(run))
        sampling = Sampling(each.int(), each.float(), each, each.float(), each.float())
        speculative.advance(config, params, cache, each, Chooser(run, sampling))

    with compiling() as compiled:
        serve([100], 256, prefills=False)
    assert {"_streamed_matmul", "_recurrent_step", "_paged_attention", "_merge_splits"} <= {c.name for c in compiled}

    with compiling() as compiled:
        for lengths in [1], [12], [24], [50], [100], [160], [256], [700], [90] * 4, [20] * 12, [20] * 70:
            serve(lengths, 2048)
        warm = len(compiled)
        for lengths in [3], [64], [1000], [17, 33], [5] * 7, [31] * 16, [9] * 33:
            serve(lengths, 64 * (len(lengths) + 32))
        serve([40, 1, 23], 2048, padded=True)  # as for a graph. A meta tensor raises if the host reads it
        assert len(compiled) == warm, compiled[warm:]


def test_a_round_compiles_and_lengths_are_in_no_compile_key():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    rounds_and_prefills()
