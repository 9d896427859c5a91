# LoRA on chats for a 4B model, on one device:
#   deltafold train examples/recipes/lora-4b.yaml --model MODEL_FOLDER --data chats.jsonl
model: qwen3.5-4b  # a preset, with random weights: give your model's folder
data: chats.jsonl
eval-split: 0.02
out: runs/lora-4b
dtype: bfloat16  # float8 halves the frozen projections

lora-rank: 16
lora-alpha: 32
lora-targets: all-linear

epochs: 1
seq-len: 4096
batch: 1  # packed rows; a step has 1 x 4
accumulate: 4
lr: 2e-4
remat: true  # with memory to spare, --no-remat is faster
save-every: 200
eval-every: 200
