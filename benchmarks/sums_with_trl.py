"""The work of examples/sums.py, done by TRL on the CPU, and judged in the same way.

    OMP_NUM_THREADS=1 python benchmarks/sums_with_trl.py grpo|dpo OUT

Gradient checkpointing, which TRL turns on by default, is off here, since it would only slow TRL down.
"""

import runpy
import sys
import time
from pathlib import Path

import datasets
import peft
import trl

task = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sums.py"))
method, out = sys.argv[1:]
ours = task["COMMON"] | task["OPTIONS"][method]
common = {
    "output_dir": out, "max_steps": ours["steps"], "learning_rate": ours["lr"], "lr_scheduler_type": "constant",
    "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": [],
    "model_init_kwargs": {"dtype": "float32"}, "seed": 0,
}  # fmt: skip
lora = peft.LoraConfig(r=ours["lora_rank"], lora_alpha=2 * ours["lora_rank"], target_modules="all-linear")

if method == "grpo":
    sampling = {"num_generations": ours["group"], "max_completion_length": ours["max_new_tokens"]}
    args = trl.GRPOConfig(per_device_train_batch_size=ours["batch"] * ours["group"], **sampling, **common)
    kind, records, more = trl.GRPOTrainer, task["prompts"](), {"reward_funcs": [task["right"], task["brief"]]}
else:
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, ours["sft_weight"]]}
    args = trl.DPOConfig(per_device_train_batch_size=ours["batch"], **losses, **common)
    kind, records, more = trl.DPOTrainer, task["pairs"](), {}

start = time.process_time()
trainer = kind(ours["model"], args=args, train_dataset=datasets.Dataset.from_list(records), peft_config=lora, **more)
trainer.train()
trainer.save_model(out)
print(f"training took {time.process_time() - start:.0f} s of CPU time")
print("after:", task["good_answers"](out))
