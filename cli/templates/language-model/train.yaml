# Fine-tune a Hugging Face language model with LoRA. It needs: pip install "mpt-train[hf]"
# The first run downloads the model (350 MB). Afterwards: mpt export RUN_DIR my-model --merge
model:
  hf: distilbert/distilgpt2   # a hub name or a folder
  lora: {rank: 8, alpha: 16}  # remove this to train every weight, with an lr near 5e-5

data:
  # Records of `prompt` and `completion`, of `text`, or of `messages`.
  train: {path: examples.jsonl}
  val_fraction: 0.15
  max_length: 128

optimizer: {name: adamw, lr: 2e-3, weight_decay: 0}
schedule: {name: cosine, warmup: 10%}

train:
  epochs: 4
  batch_size: 8
  max_grad_norm: 1
