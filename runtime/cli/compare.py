"""`deltafold compare`."""

import json

from ..training.settings import Settings
from .deciding import TrainData, show, takes_decision_settings
from .options import AsJson


@takes_decision_settings(
    data="Decision records with gold labels, none of them trained on.",
    out="A new folder for metrics.json, predictions.jsonl and report.html.  [default: one under runs/]",
)
def compare(settings: Settings, train_data: TrainData = None, as_json: AsJson = False) -> None:
    """Find out whether an adapter decides better than its base model."""
    from ..decisions import evaluation
    from ..decisions.comparison import figures, letters, outcomes, verdict

    metrics = evaluation.compare(settings, train_data or ())
    if as_json:
        show(json.dumps(metrics))
    else:
        show(*(part(metrics) for part in (figures, outcomes, letters, verdict)))
