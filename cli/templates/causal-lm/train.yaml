# Teach a chat model a way of answering, with LoRA. Afterwards: mpt chat RUN
name: chat
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder; this one is a 270 MB download
  lora: {rank: 8, alpha: 16, targets: all-linear}  # remove this to train every weight, with an lr near 2e-5
data:
  train: chats.jsonl  # model-written examples. Alpaca and ShareGPT records work too
  val_fraction: 0.15
optimizer: {lr: 2e-3}
train: {epochs: 2, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
