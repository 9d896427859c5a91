"""Train several LoRA adapters at once over one frozen base, each with its own seed and learning rate."""

import torch

from deltafold import functional as F
from deltafold import models, parallel

TEXT = list(b"one base, many adapters")
RATES = [1e-4, 1e-3, 1e-2]


def main() -> None:
    config = models.preset("tiny", layers=2, mtp_heads=0)
    base, batch = models.init(config, seed=0), F.pack([TEXT])
    members = [models.lora.init(config, rank=4, seed=seed) for seed in range(len(RATES))]
    adapters, states = parallel.stack(members), parallel.stack([F.adamw(0.0).init(member) for member in members])

    def loss(adapter, batch):
        return models.loss(config, models.lora.attach(base, adapter), batch)[0]

    def step(adapter, state, rate, batch):
        value, grads = F.value_and_grad(loss)(adapter, batch)
        adapter, state, _ = F.step(F.adamw(rate), adapter, grads, state)
        return adapter, state, value

    for number in range(1, 5):
        adapters, states, losses = parallel.ensemble(step, mapped=3)(adapters, states, torch.tensor(RATES), batch)
        print(f"step {number}  losses", *(f"{value:.3f}" for value in losses))

    winner = int(losses.argmin())
    best = parallel.unstack(adapters)[winner]
    print(f"the rate {RATES[winner]} did best: its adapter's loss is now {loss(best, batch):.3f}")


if __name__ == "__main__":
    main()
