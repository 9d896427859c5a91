# Full training of Intern-S2-Preview and its prediction head, on two hosts of eight 64 GiB NPUs. On each host:
#   torchrun --nnodes 2 --node-rank N --nproc-per-node 8 --master-addr HOST_0 -m deltafold \
#       train examples/recipes/intern-s2-preview-npu.yaml --model MODEL_FOLDER --data chats.jsonl
# It has not run on NPUs. Check the devices with `deltafold doctor --check` first; docs/ascend.md has the environment.
model: intern-s2-preview  # a preset, with random weights: give your model's folder
data: chats.jsonl
out: runs/intern-s2  # on storage that both hosts share
device: npu
dtype: bfloat16
precision: mixed
mesh: fsdp=16,ep=8  # experts are spread within a host, so their tokens never cross the network

epochs: 1
seq-len: 8192
batch: 1  # packed rows; a step has 1 x 16 ranks
lr: 1e-5
weight-decay: 0.1
remat: true

mtp-depth: 2
mtp-loss: tv

save-every: 200
keep: 2
