"""`deltafold data`."""

import sys
from typing import Annotated

from typer import Argument, Option

from ..settings import Settings
from ..system.terminal import printable
from .options import AsJson, takes_settings


@takes_settings(
    ("model", "revision", "columns", "data_weights", "chat_template", "seq_len", "max_pixels", "video_prompt"),
    data_weights="Each FILE's share of the training rows, as in 3,1.",
    model="Whose tokenizer and template to use: a Hugging Face folder or hub id, or a preset.",
    chat_template="A Jinja file to use in place of the model's template.",
)
def data(
    settings: Settings,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Data files, folders or patterns.")],
    show: Annotated[
        int | None, Option(min=0, metavar="N", help="Records to print.", show_default="3; all with --json")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what training would learn from some data, with totals. No weights are loaded."""
    from ..data import prepare, preview
    from ..training.defaults import open_model, row_length

    source = open_model(settings, weights=False)
    tokenizer = source.tokenizer
    config = source.config
    length = row_length(settings, config)
    dataset = prepare(
        files,
        tokenizer,
        length=length,
        vocab_size=config.vocab_size,
        columns=settings.columns,
        processor=source.processor,
    )
    totals = (dataset.mix(settings.data_weights) if settings.data_weights else dataset).describe()
    if as_json:
        preview.print_json(dataset, tokenizer, show)
    else:
        preview.print_records(dataset, tokenizer, 3 if show is None else show)
    print(printable(totals), file=sys.stderr if as_json else sys.stdout)
