"""Every option of a run, once: the command line's flags, help and YAML keys are made from these fields.

Nothing here imports torch, so that `deltafold train --help` is quick.
"""

# ruff: noqa: RUF009
import os
import reprlib
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from datetime import date
from numbers import Integral, Real
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

PathName = str | os.PathLike[str]
Paths = PathName | Sequence[PathName]
Number = TypeVar("Number", int, float)

MAX_NPROC = 256
_MAX_ROWS = 1 << 16
USUAL_LENGTH = 2048  # of a row, unless the model has fewer positions
VIDEO_PROMPTS = ("nested", "flat")

# Short names for --objective, which takes any MODULE:NAME.
OBJECTIVES = {
    "lm": "deltafold.runtime.objectives.language_model:LanguageModel",
    "decision": "deltafold.runtime.decisions.objective:Decision",
    "dpo": "deltafold.runtime.objectives.dpo:DPO",
    "grpo": "deltafold.runtime.objectives.grpo:GRPO",
    "distill": "deltafold.runtime.objectives.distill:Distill",
}


@dataclass(frozen=True)
class Rule:
    """What an option means and accepts. `kind` is int, float, bool, str, `os.PathLike`, or one of three sequences.

    A `list` holds paths. A `tuple` holds words, and is stored as one string with commas between them. An `array` holds
    numbers, which may be given as such a string.
    """

    section: str
    kind: type
    help: str
    usually: str | None = None  # what None comes to
    least: float | None = None
    most: int | None = None
    above: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    may_change: bool = False  # on --resume


def _option(default: Any, *rule: Any, **limits: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(*rule, **limits)})


# The sections of --help
_MODEL = "Model and device"
_DATA = "Data"
_STEPS = "Steps and optimizer"
_LORA = "LoRA"
_MTP = "Multi-token prediction"
_EXPERTS = "Experts"
_MEDIA = "Images, video and time series"
_POST = "Preferences, RL and distillation"
_SHARDING = "Sharding"
_RESULTS = "Results"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `deltafold train`, with `_` for `-`. `None` takes a default that suits the model and the data."""

    # fmt: off
    # Models, data and templates may be named differently on --resume, because their contents are compared instead.
    model: PathName = _option(
        "tiny", _MODEL, os.PathLike,
        "A Hugging Face folder or hub id, a run's checkpoint, or a preset with random weights.", may_change=True)
    adapter: PathName | None = _option(
        None, _MODEL, os.PathLike, "A PEFT LoRA folder, or a LoRA run's checkpoints/step-N.", may_change=True)
    dtype: str | None = _option(
        None, _MODEL, str, "The dtype of the weights; float8 is for frozen ones.",
        "bfloat16; float32 on the CPU", choices=("float32", "bfloat16", "float16", "float8"))
    precision: str = _option(
        "mixed", _MODEL, str, "mixed keeps float32 master weights and moments; lean rounds bfloat16 stochastically.",
        choices=("mixed", "lean"))
    remat: bool = _option(False, _MODEL, bool, "Recompute each layer, to save memory.", may_change=True)
    device: str = _option("auto", _MODEL, str, "auto, cpu, cuda or npu, or one by number: cuda:1.", may_change=True)
    backend: str = _option(
        "auto", _MODEL, str, "Whose operators run: auto, reference (plain torch), triton or ascend.",
        may_change=True)
    nproc: int = _option(1, _MODEL, int, "Start this many local ranks.", least=1, most=MAX_NPROC, may_change=True)
    mesh: str | None = _option(
        None, _MODEL, str, "Sizes of dp, fsdp, sp, tp and ep, as in fsdp=4,sp=2.", "fsdp over all ranks",
        may_change=True)
    affinity: PathName = _option(
        "auto", _MODEL, os.PathLike, "Bind ranks to nearby cores: auto, off, or a file from `deltafold affinity`.",
        may_change=True)

    data: Paths | None = _option(
        None, _DATA, list, "A file, folder or pattern. Repeat it for several.", "a built-in sample", may_change=True)
    objective: str = _option(
        "lm", _DATA, str, "What is learned: lm for text, decision, dpo, grpo, distill, or your own MODULE:NAME.")
    columns: str | None = _option(
        None, _DATA, str, "Name columns that are not recognised, as in prompt=Frage,completion=Antwort.",
        may_change=True)
    chat_template: PathName | None = _option(
        None, _DATA, os.PathLike, "A Jinja file to use, and to save, in place of the model's template.",
        may_change=True)
    seq_len: int | None = _option(None, _DATA, int, "Tokens in a packed row.", str(USUAL_LENGTH), least=2, most=1 << 24)
    eval_data: Paths | None = _option(
        None, _DATA, list, "Held-out data, scored before, during and after training.", may_change=True)
    eval_split: float | None = _option(
        None, _DATA, float, "Hold out this share of --data, or this many documents.", above=0)

    steps: int | None = _option(None, _STEPS, int, "Optimizer steps.", "one epoch", least=1, below=2**31)
    epochs: float | None = _option(
        None, _STEPS, float, "Passes over the data, in place of --steps.", above=0, below=1e9)
    batch: int | None = _option(None, _STEPS, int, "Rows for each rank and micro-step.", "1", least=1, may_change=True)
    accumulate: int | None = _option(None, _STEPS, int, "Micro-steps in a step.", "1", least=1, may_change=True)
    weighting: str = _option(
        "token", _STEPS, str,
        "Give each token or each sample the same weight in the loss; sqrt weights a sample by the root of its length.",
        choices=("token", "sample", "sqrt"))
    lr: float | None = _option(
        None, _STEPS, float, "Peak learning rate.", "1e-5; LoRA and MTP heads 2e-4; presets by size", least=0)
    warmup: float | None = _option(
        None, _STEPS, float, "Steps of warm-up, or below 1 their share of all steps.", "0.05", least=0)
    schedule: str | None = _option(
        None, _STEPS, str, "How the rate falls after warm-up.", "cosine", choices=("cosine", "linear", "constant"))
    final_lr: float = _option(0.0, _STEPS, float, "The rate that the schedule ends at.", least=0)
    weight_decay: float = _option(0.0, _STEPS, float, "Decoupled weight decay, on matrices only.", least=0)
    beta1: float = _option(0.9, _STEPS, float, "AdamW's decay of the mean gradient.", least=0, below=1)
    beta2: float = _option(0.999, _STEPS, float, "AdamW's decay of the squared gradient.", least=0, below=1)
    eps: float = _option(1e-8, _STEPS, float, "AdamW's epsilon.", above=0)
    clip: float = _option(1.0, _STEPS, float, "Largest gradient norm; 0 does not clip.", least=0)
    seed: int = _option(0, _STEPS, int, "Decides new weights, the order of the data, and dropout.", least=0)

    lora_rank: int | None = _option(
        None, _LORA, int, "Train an adapter of this rank.", "0, which trains the whole model", least=0)
    lora_alpha: float | None = _option(None, _LORA, float, "Updates scale by alpha / rank.", "twice the rank", above=0)
    lora_dropout: float | None = _option(None, _LORA, float, "Dropout on the adapter's inputs.", "0", least=0, below=1)
    lora_targets: str | Sequence[str] | None = _option(
        None, _LORA, tuple, "Scopes, projections or patterns, separated by commas.", "attention and MLP projections")

    mtp_depth: int | None = _option(
        None, _MTP, int, "Further tokens to predict.", "1 if the model's head trains, else 0", least=0, below=33)
    mtp_heads: int | None = _option(
        None, _MTP, int, "Add MTP heads until the model has this many. One head serves every depth.", least=1, below=33)
    mtp_only: bool = _option(False, _MTP, bool, "Train the MTP heads alone, on a frozen model.")
    mtp_loss: str = _option(
        "ce", _MTP, str, "Cross-entropy, or total variation from the main head.", choices=("ce", "tv"))
    mtp_weight: float = _option(0.1, _MTP, float, "The weight of the MTP loss.", least=0)
    mtp_normed_input: bool = _option(True, _MTP, bool, "Feed the heads the normed state, as serving engines do.")
    mtp_detach_inputs: bool = _option(False, _MTP, bool, "Keep the heads' gradient from the backbone and embedding.")
    mtp_detach_head: bool = _option(False, _MTP, bool, "Keep the heads' gradient from the output matrix.")

    balance_weight: float | None = _option(
        None, _EXPERTS, float, "The weight of the load-balancing loss.", "the model's own", least=0)
    balance_pooled: bool = _option(False, _EXPERTS, bool, "Balance all ranks of a micro-batch together, not each row.")
    router_z_weight: float = _option(0.0, _EXPERTS, float, "The weight of the routers' z-loss.", least=0)

    sync: str = _option(
        "step", _SHARDING, str, "When gradients are reduced. micro-step never holds them whole, but sends more.",
        choices=("step", "micro-step"), may_change=True)
    interleave: bool = _option(
        False, _SHARDING, bool, "Run micro-batches in pairs, to hide the experts' exchange.", may_change=True)
    keep_gathered: str | None = _option(
        None, _SHARDING, str, "Weights to keep whole for a step: mtp, layers, or both with a comma.", may_change=True)
    release: str | None = _option(
        None, _SHARDING, str, "Weights to hold whole only while in use: embed, head, or both.", may_change=True)
    prefetch: bool = _option(True, _SHARDING, bool, "Gather what --release names one layer ahead.", may_change=True)
    reduce_in_float32: bool = _option(
        False, _SHARDING, bool, "Send gradients in float32, instead of in their weights' dtype.", may_change=True)

    out: PathName | None = _option(
        None, _RESULTS, os.PathLike, "The run's folder.", "new, under runs/", may_change=True)
    resume: bool = _option(False, _RESULTS, bool, "Continue from the newest checkpoint in --out.", may_change=True)
    save_every: int | None = _option(
        None, _RESULTS, int, "Steps between checkpoints; 0 saves one only when stopped.", "500", least=0,
        may_change=True)
    keep: int = _option(3, _RESULTS, int, "Checkpoints to keep; 0 keeps all.", least=0, may_change=True)
    eval_every: int | None = _option(
        None, _RESULTS, int, "Steps between evaluations.", "at the start and the end", least=1, may_change=True)
    log_every: int | None = _option(
        None, _RESULTS, int, "Steps between printed lines.", "20 lines, and one a minute", least=1, may_change=True)
    peak_tflops: float | None = _option(
        None, _RESULTS, float, "A device's peak speed, which MFU is a share of.", "known for NVIDIA's cards", above=0,
        may_change=True)
    tensorboard: bool = _option(False, _RESULTS, bool, "Write TensorBoard events too.", may_change=True)

    # Fields keep their order from release to release, so later ones follow here, whatever their section.
    imports: str | Sequence[str] | None = _option(
        None, _MODEL, list, "A Python file or module to import first, which registers your own layers. Repeat it for "
        "several.", may_change=True)
    revision: str | None = _option(None, _MODEL, str, "A hub model's branch, tag or commit.", may_change=True)
    data_weights: Sequence[float] | None = _option(
        None, _DATA, array, "Each --data entry's share of the training rows, as in 3,1.", "their sizes", above=0)
    optimizer: str = _option(
        "adamw", _STEPS, str, "muon is for the hidden matrices, and leaves the rest to AdamW.",
        choices=("adamw", "muon"))
    freeze: str | Sequence[str] | None = _option(
        None, _STEPS, tuple, "Leaves that do not train, by any part of their path, as in embed,layers.0,*.mlp.down.")
    extend: bool = _option(
        False, _RESULTS, bool, "With --resume, go on to a higher --steps or --epochs, on a new schedule.",
        may_change=True)
    jit: bool = _option(
        True, _MODEL, bool, "On a GPU, replay steps as CUDA graphs where Python would hold them up.", may_change=True)
    matmul: str | None = _option(
        None, _MODEL, str, "float8 runs the matmuls of large projections in FP8, and stores frozen ones in FP8.",
        "the weights' dtype", choices=("float8",))
    train_encoders: bool = _option(
        False, _MEDIA, bool, "Train the encoders that the data needs too: whole, or with --lora-rank by LoRA.")
    max_pixels: int | None = _option(
        None, _MEDIA, int, "Scale each image or frame down to this area. 1,024 pixels are one token.",
        "the model's own", least=1, below=2**31)
    video_prompt: str | None = _option(
        None, _MEDIA, str, "nested puts a start and an end token around all of a video's slices; flat leaves them out.",
        "the model's own", choices=VIDEO_PROMPTS)
    beta: float | None = _option(
        None, _POST, float, "How closely the model is held to the reference.", "dpo 0.1; simpo 2; grpo 0", least=0)
    preference_loss: str | None = _option(
        None, _POST, str, "The loss of --objective dpo.", "dpo", choices=("dpo", "ipo", "simpo", "orpo"))
    sft_weight: float | None = _option(
        None, _POST, float, "The weight of the chosen answers' cross-entropy.", "0; orpo 1", least=0)
    simpo_margin: float | None = _option(None, _POST, float, "The gap between rewards that simpo aims for.", "0.5")
    reward: str | Sequence[str] | None = _option(
        None, _POST, list, "A reward function, as FILE.py:FUNCTION. Repeat it for several.", may_change=True)
    reward_weights: Sequence[float] | None = _option(None, _POST, array, "Each reward's weight, as in 1,0.5.", "1")
    group: int | None = _option(
        None, _POST, int, "Answers sampled for each prompt.", "grpo 8; distill 1", least=1, most=4096)
    max_new_tokens: int | None = _option(None, _POST, int, "The most tokens in a sampled answer.", "512", least=1)
    temperature: float | None = _option(
        None, _POST, float, "The temperature of sampling, which the loss uses too.", "1", least=0.01, most=100)
    policy_loss: str | None = _option(
        None, _POST, str, "The loss of --objective grpo.", "dapo", choices=("dapo", "grpo", "dr_grpo", "gspo", "cispo"))
    scale_rewards: str | None = _option(
        None, _POST, str, "Divide advantages by the standard deviation of the group's or the batch's rewards.",
        "group; dr_grpo none", choices=("group", "batch", "none"))
    updates: int | None = _option(None, _POST, int, "Updates on each step's answers.", "1", least=1, most=1024)
    clip_low: float | None = _option(
        None, _POST, float, "Importance ratios are clipped this far below 1.", "0.2; gspo 3e-4", least=0, most=1)
    clip_high: float | None = _option(
        None, _POST, float, "Importance ratios are clipped this far above 1. For cispo, it is the largest ratio.",
        "0.2; gspo 4e-4; cispo 5", least=0)
    mask_truncated: bool = _option(False, _POST, bool, "Leave answers that reach the limit out of the loss.")
    max_correction: float | None = _option(
        None, _POST, float, "The cap on the importance weight between trainer and sampler; 0 uses no such weight.",
        "2", least=0)
    teacher: PathName | None = _option(
        None, _POST, os.PathLike, "The model that --objective distill learns from.", may_change=True)
    teacher_adapter: PathName | None = _option(
        None, _POST, os.PathLike, "A LoRA adapter to attach to the teacher.", may_change=True)
    divergence: str | None = _option(
        None, _POST, str, "reverse is KL(student, teacher), and forward is KL(teacher, student).", "reverse",
        choices=("reverse", "forward"))
    drafts: int | None = _option(
        None, _POST, int, "Tokens that the MTP head guesses in each round of sampling.", "0", least=0, below=33)
    max_batch: int | None = _option(
        None, _POST, int, "The most answers that a rank samples at once.", "256", least=1, may_change=True)
    sampler_cache: str | None = _option(
        None, _POST, str, "Whether the sampler holds its memory while the model trains.", "auto: if there is room",
        choices=("auto", "keep", "release"), may_change=True)
    # fmt: on

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _checked(option, value))
        if self.given("backend"):
            from ..functional import Run

            Run(self.backend)  # which refuses an unknown name
        for one, other in _EXCLUSIVE:
            if getattr(self, one) and getattr(self, other):
                _refuse(f"{flag(one)} and {flag(other)} cannot be used together. Leave one out.")
        if (rows := (self.batch or 1) * (self.accumulate or 1)) > _MAX_ROWS:
            _refuse(f"--batch times --accumulate is {rows:,}, and must be at most {_MAX_ROWS:,}. They count rows.")
        if self.resume and self.out is None:
            _refuse("--resume needs --out, the folder of the run to continue.")
        if self.extend and not self.resume:
            _refuse("--extend continues a run, so it needs --resume and --out.")
        if self.objective not in OBJECTIVES and not all(self.objective.partition(":")):
            _refuse(f"--objective {self.objective!r} is unknown. Choose one of: {', '.join(OBJECTIVES)}, MODULE:NAME.")
        if self.eval_every and not (self.eval_data or self.eval_split or self.resume):
            _refuse("--eval-every has nothing to evaluate. Add --eval-data FILE or --eval-split 0.05.")
        if self.warmup and self.warmup > 1 and self.warmup % 1:
            _refuse(f"--warmup {self.warmup} is neither a whole number of steps nor a share below 1.")

    def given(self, *names: str) -> list[str]:
        """The flags of those among these options that are not at their defaults."""
        return [flag(name) for name in names if getattr(self, name) != getattr(Settings, name)]


if TYPE_CHECKING:

    @dataclass(frozen=True, kw_only=True)
    class Resolved(Settings):
        """Settings with their defaults filled in. Only `steps` may still be None, until the data has been read."""

        dtype: str
        seq_len: int
        steps: int
        batch: int
        accumulate: int
        lr: float
        warmup: float
        schedule: str
        lora_rank: int
        mtp_depth: int
        save_every: int

else:  # users get these settings back, and compare them with their own
    Resolved = Settings


ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_split"))  # two ways to say one thing
_EXCLUSIVE = (*ALTERNATIVES, *(("mtp_only", name) for name in ("lora_rank", "adapter", "train_encoders")))
SCORING = (  # the options that evaluation shares
    *("model", "adapter", "dtype", "device", "backend", "nproc", "mesh", "data", "columns", "chat_template"),
    *("seq_len", "batch", "seed", "mtp_depth", "mtp_loss", "imports", "revision", "max_pixels", "video_prompt"),
)
DECIDING = (*(name for name in SCORING if not name.startswith(("columns", "mtp_", "video_"))), "out")  # and decisions
RULES: dict[str, Rule] = {option.name: option.metadata["rule"] for option in fields(Settings)}
SHARDING = tuple(name for name, rule in RULES.items() if rule.section == _SHARDING)
OF_POST_TRAINING = tuple(name for name, rule in RULES.items() if rule.section == _POST)
OF_THE_LM_LOSS = (  # and of its data. Other objectives refuse them
    *("columns", "weighting", "data_weights"),
    *(name for name, rule in RULES.items() if rule.section in (_MTP, _EXPERTS)),
)


def words(text: str | Sequence[str] | None) -> tuple[str, ...]:
    """The words of an option that is stored with commas between them."""
    listed = text.split(",") if isinstance(text, str) else text or ()
    return tuple(word.strip() for word in listed if word.strip())


def flag(name: str) -> str:
    return "--import" if name == "imports" else "--" + name.replace("_", "-")  # `import` cannot be a field's name


def _checked(option: Field[Any], value: Any) -> Any:
    """`value` in the one form that is stored and compared: paths as strings, and numbers in their option's type."""
    rule = RULES[option.name]
    said = f"{flag(option.name)} {value!r}"
    if option.name in ("model", "optimizer", "objective", "data") and _is_python_object(value):
        _refuse(
            f"`Settings.{option.name}` takes only names. Pass this {type(value).__name__} as an argument of its own: "
            f"runtime.train(settings, {option.name}=...)"
        )
    if rule.kind is list:
        several = isinstance(value, Sequence) and not isinstance(value, str)
        return tuple(user_path(path, flag(option.name)) for path in (value if several else [value]))
    if rule.kind is tuple:
        listed = [value] if isinstance(value, str) else value
        if not isinstance(listed, Sequence) or not all(isinstance(word, str) for word in listed):
            _refuse(f"{said} must be a string or a list of strings.")
        return ",".join(listed)
    if rule.kind is array:
        try:
            items = [value] if isinstance(value, str) else list(value)
            numbers = [x for item in items for x in (map(float, item.split(",")) if isinstance(item, str) else [item])]
        except (TypeError, ValueError):
            _refuse(f"{said} must be numbers with commas between them, or a list of numbers.")
        return tuple(checked_number(flag(option.name), number, float, above=rule.above) for number in numbers)
    if rule.kind is os.PathLike:
        return user_path(value, flag(option.name))
    if rule.kind in (int, float):
        limits = {"least": rule.least, "most": rule.most, "above": rule.above, "below": rule.below}
        return checked_number(flag(option.name), value, rule.kind, **limits)
    if not isinstance(value, rule.kind):
        _refuse(f"{said} must be {'True or False' if rule.kind is bool else 'a string'}.")
    if rule.choices and value not in rule.choices:
        _refuse(f"{said} is unknown. Choose one of: {', '.join(rule.choices)}.")
    return value


def _is_python_object(value: Any) -> bool:
    """Whether `value` is a model, a function or records, rather than a scalar or a date that YAML may have read."""
    if isinstance(value, list | tuple) and value:
        return callable(value[0]) or isinstance(value[0], Mapping)
    return not isinstance(value, str | bytes | os.PathLike | int | float | list | tuple | dict | date | None)


def user_path(path: PathName, name: str = "the path") -> str:
    """`path` with a leading ~ expanded. One that no file could have is refused, as the value of `name`."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        _refuse(f"{name} {path!r} must be a name or a path.")
    expanded = os.path.expanduser(path)
    if not expanded.startswith("~"):
        return expanded
    first = PurePath(expanded).parts[0]
    if not os.path.lexists(first):
        _refuse(f"{name} {expanded}: there is no user {first[1:]!r}. For a file of that name, write ./{expanded}")
    return os.path.abspath(expanded)


def checked_number(
    name: str,
    value: Any,
    kind: type[Number],
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Number:
    """`value` as a finite `int` or `float`, within inclusive (`least`, `most`) and exclusive limits."""
    said = f"{name} {reprlib.repr(value)}"
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not is_number or not abs(value) <= sys.float_info.max:
        _refuse(f"{said} must be a {'whole' if kind is int else 'finite'} number.")
    if least is not None and value < least:
        _refuse(f"{said} must be at least {least:,}.")
    if most is not None and value > most:
        _refuse(f"{said} must be at most {most:,}.")
    if above is not None and value <= above:
        _refuse(f"{said} must be above {above:,}.")
    if below is not None and value >= below:
        _refuse(f"{said} must be below {below:,}.")
    return kind(value)


def _refuse(message: str) -> NoReturn:
    from ..functional.core.errors import InputError

    raise InputError(message)
