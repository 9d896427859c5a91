"""`deltafold calibrate`."""

import json

from ..training.settings import Settings
from .deciding import TrainData, show, takes_decision_settings
from .options import AsJson


@takes_decision_settings(
    data="Decision records with targets or gold labels, none of them trained on.",
    out="The folder for decision_config.json.  [default: the adapter's]",
)
def calibrate(settings: Settings, train_data: TrainData = None, as_json: AsJson = False) -> None:
    """Refit the temperatures that `decide` uses. No answer changes, only how sure it is."""
    from ..decisions import evaluation

    fitted = evaluation.calibrate(settings, train_data or ())
    if as_json:
        show(json.dumps(fitted))
        return
    counts, temperatures = fitted["questions_by_type"], fitted["temperature_by_type"]
    show(
        [
            ["type", "questions", "temperature"],
            *([kind, f"{counts[kind]:,}", f"{temperatures[kind]:.3f}"] for kind in counts),
        ],
        f"Mean soft cross-entropy: {fitted['before_loss']:.4f} before, {fitted['after_loss']:.4f} after.",
    )
