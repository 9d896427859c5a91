"""Per-example gradients: find the document that pulls hardest, and clip each one's gradient as DP-SGD does."""

from functools import partial

import torch

from deltafold import functional as F
from deltafold import models, parallel

TEXTS = ["the cat sat on the mat", "the dog sat on the log", "zzzzzzzzzzzzzzzzzzzzzz", "a shorter one"]


def main() -> None:
    config = models.preset("tiny")
    params = models.init(config, seed=0)
    batch = F.pack([list(text.encode()) for text in TEXTS])

    grad_fn = F.value_and_grad(partial(models.loss, config), has_aux=True)
    (losses, _), grads = parallel.per_example(grad_fn)(params, batch)  # every leaf gains an axis of documents
    norms = parallel.ensemble(F.global_norm)(grads)
    for text, loss, norm in zip(TEXTS, losses, norms, strict=True):
        print(f"loss {loss:.3f}  gradient norm {norm:6.2f}  {text}")

    factors = (1.0 / norms).clamp(max=1.0) / len(TEXTS)
    clipped = F.tree.map(lambda grad: torch.tensordot(factors, grad, 1), grads)
    print(f"the mean of the clipped gradients has norm {F.global_norm(clipped):.3f}")


if __name__ == "__main__":
    main()
