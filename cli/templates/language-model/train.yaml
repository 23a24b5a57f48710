# Fine-tune a language model with LoRA. Afterwards: mpt predict RUN examples.jsonl
name: language-model
model:
  hf: distilbert/distilgpt2  # a hub name or a folder; this one is a 350 MB download
  lora: {rank: 8, alpha: 16}  # remove this to train every weight, with an lr near 5e-5
data: {train: examples.jsonl, val_fraction: 0.15}  # records of `prompt` and `completion`, or of `text`
optimizer: {lr: 2e-3, weight_decay: 0}
schedule: {name: cosine, warmup: 10%}
train: {epochs: 4, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
