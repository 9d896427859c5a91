"""`deltafold eval`."""

import json

from ..settings import SCORING, Settings
from ..system.terminal import is_first_rank
from .options import AsJson, takes_settings


@takes_settings(
    SCORING,
    data="A file, folder or pattern. Repeat it for several.  [required]",
    chat_template="A Jinja file to use in place of the model's template.",
    seed="Decides a preset's weights.",
    mtp_depth="Also score the MTP heads, to this depth.",
)
def evaluate(settings: Settings, as_json: AsJson = False) -> None:
    """Measure a model's loss on some data.

    That is the mean cross-entropy of the tokens that training would learn.
    """
    from ..training import evaluation

    scores = evaluation.evaluate(settings)
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        numbers = value if isinstance(value, list) else [value]
        print(f"{name:<16}", *(f"{number:,}" if isinstance(number, int) else f"{number:.4f}" for number in numbers))
