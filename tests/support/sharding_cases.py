"""Models and batches in which a wrong cut or a wrong weight shows."""

import dataclasses

import torch

from deltafold import functional as F
from deltafold import models

# An odd length, rows of very different weight, and a row of padding alone.
ROWS = [[14, 9], [23], [3, 4, 11], [2], [7, 12], [], [21], [5, 5, 5, 8]]


def packed(rows=ROWS, length=23, seed=0):
    """Each document draws on token ids of its own, and the first third of it is not supervised."""
    generator, firsts = torch.Generator().manual_seed(seed), iter(range(0, 256, 16))
    documents = [[next(firsts) + torch.randint(16, (size,), generator=generator) for size in row] for row in rows]
    labels = [[torch.where(torch.arange(len(ids)) < len(ids) // 3, -100, ids) for ids in row] for row in documents]
    return F.pack_rows(documents, length, labels)


def perturbed(tree, seed=1):
    """No norm is neutral, no adapter is zero, and states decay slowly."""
    generator = torch.Generator().manual_seed(seed)

    def leaf(path, x):
        noise = torch.randn(x.shape, generator=generator) * (0.3 if x.ndim == 1 or path.endswith("conv") else 0.02)
        return x + noise - 4 * path.endswith("a_log")

    return F.tree.map_with_path(leaf, tree)


def model(name, dtype):
    config = models.preset(name)
    return config, F.tree.map(lambda leaf: leaf.to(dtype), perturbed(models.init(config)))


def short_model(name):
    """One layer of each kind, and the prediction head."""
    config = models.preset(name)
    config = dataclasses.replace(config, blocks=config.blocks[2:])
    return config, perturbed(models.init(config))


def stop_after_one_step(metrics):
    """Here, because ranks must be able to import it."""
    return metrics["step"] == 1


def assert_same(actual, expected, tolerance=2e-5):
    """Each leaf agrees to `tolerance` of its largest value."""
    actual, expected = F.tree.paths(actual), F.tree.paths(expected)
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        got, wanted = actual[path].cpu().double(), wanted.cpu().double()
        assert got.shape == wanted.shape, path
        error, scale = (got - wanted).abs().max(), wanted.abs().max()
        assert error <= tolerance * scale, f"{path} is off by {error:.3g}, where values reach {scale:.3g}"
