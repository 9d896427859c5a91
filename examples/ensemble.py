"""Train three models from different seeds in one loop, and average their predictions."""

import math
from functools import partial

from deltafold import functional as F
from deltafold import models, parallel

TEXT = list(b"one for the money, two for the show")


def main() -> None:
    config = models.preset("tiny", layers=2, mtp_heads=0)
    batch = F.pack([TEXT])
    optimizer = F.chain(F.clip_by_global_norm(1.0), F.adamw(2e-3))
    members = [models.init(config, seed=seed) for seed in range(3)]
    params, states = parallel.stack(members), parallel.stack([optimizer.init(member) for member in members])

    def step(params, state, batch):
        (loss, _), grads = F.value_and_grad(partial(models.loss, config), has_aux=True)(params, batch)
        params, state, _ = F.step(optimizer, params, grads, state)
        return params, state, loss

    for number in range(1, 5):
        params, states, losses = parallel.ensemble(step, mapped=2)(params, states, batch)
        print(f"step {number}  losses", *(f"{loss:.3f}" for loss in losses))

    logprobs = parallel.ensemble(partial(models.token_logprobs, config))(params, batch)[..., 1:]
    together = logprobs.logsumexp(0) - math.log(len(members))
    print(f"mean loss of the members {-logprobs.mean():.4f}, and of their mixture {-together.mean():.4f}")


if __name__ == "__main__":
    main()
