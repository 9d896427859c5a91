# Decision LoRA for a 4B model on one device:
#   deltafold train examples/recipes/decision-lora-4b.yaml --model MODEL_FOLDER --data train.jsonl --eval-data dev.jsonl
objective: decision
model: qwen3.5-4b  # a preset, with random weights: give your model's folder
data: train.jsonl
eval-data: dev.jsonl
out: runs/decision-4b
dtype: bfloat16

lora-rank: 16
lora-alpha: 32
lora-dropout: 0.05
lora-targets: attention  # or language-linear, which adds the feed-forward projections

steps: 120
batch: 2  # questions; a step has 2 x 4 = 8
accumulate: 4
lr: 2e-5
remat: true  # prompts may have 8,192 tokens; short ones train faster without
save-every: 50
