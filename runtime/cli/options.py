"""The options that several commands share. Use them as annotations: `device: Device = "auto"`."""

from typing import Annotated

from typer import Option

from ..training.settings import MAX_NPROC

_MODEL = "Model and device"

Model = Annotated[
    str,
    Option(
        metavar="SOURCE",
        help="A Hugging Face folder or hub id, a run's checkpoints/step-N, or a preset (random weights).",
        rich_help_panel=_MODEL,
    ),
]
Adapter = Annotated[
    str | None,
    Option(metavar="SOURCE", help="A PEFT LoRA folder, or a LoRA run's checkpoints/step-N.", rich_help_panel=_MODEL),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="float32 or bfloat16; float16 outside training; float8 for frozen or exported weights.",
        rich_help_panel=_MODEL,
    ),
]
Device = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, cuda or npu, or one by number: cuda:1.", rich_help_panel=_MODEL)
]
Backend = Annotated[str, Option(metavar="NAME", help="auto, reference, triton or ascend.", rich_help_panel=_MODEL)]
Nproc = Annotated[
    int, Option(min=1, max=MAX_NPROC, metavar="N", help="Start this many local ranks.", rich_help_panel=_MODEL)
]
Mesh = Annotated[
    str | None,
    Option(
        metavar="AXES",
        help="Sizes of dp, fsdp, sp, tp and ep, as in fsdp=4,sp=2.",
        show_default="fsdp over all ranks",
        rich_help_panel=_MODEL,
    ),
]

Columns = Annotated[
    str | None,
    Option(metavar="ROLES", help="Name columns that are not recognised, as in prompt=Frage,completion=Antwort."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]
