# Decision LoRA for 35B-A3B on two devices, each with half of the 70 GB of weights:
#   deltafold train examples/recipes/decision-lora-35b-a3b.yaml --model MODEL_FOLDER --data train.jsonl --eval-data dev.jsonl
# Give `compare`, `calibrate` and `decide` the same --nproc and --mesh.
objective: decision
model: qwen3.5-35b-a3b  # a preset, with random weights: give your model's folder
data: train.jsonl
eval-data: dev.jsonl
out: runs/decision-35b-a3b
dtype: bfloat16
nproc: 2
mesh: fsdp=2,ep=2  # tokens travel to the experts, which stay where they are

lora-rank: 16
lora-alpha: 32
lora-dropout: 0.05
lora-targets: attention  # or language-linear, which adds the shared experts

steps: 120
batch: 1  # questions; a step has 1 x 4 x 2 ranks = 8
accumulate: 4
lr: 2e-5
remat: true
save-every: 50
