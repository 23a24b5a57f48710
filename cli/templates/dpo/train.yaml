# Teach a chat model to prefer one answer to another, by DPO. Afterwards: mpt chat RUN
name: preferences
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder; this one is a 270 MB download
  lora: {rank: 8, alpha: 16}
  dpo: {beta: 0.1}  # a larger beta keeps the model closer to where it started
data: {train: preferences.jsonl, val_fraction: 0.2}  # model-written examples of prompt, chosen and rejected
optimizer: {lr: 3e-4}
train: {epochs: 2, batch_size: 4, max_grad_norm: 1, eval_at_start: true}
