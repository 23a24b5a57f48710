# Fine-tune every weight of a Hugging Face language model on plain text.
# It needs `pip install ".[hf]"` in mpt's clone, and downloads the model (350 MB).
model:
  hf: distilbert/distilgpt2

data:
  train: stdlib_text.py:source_files  # or your own: {path: "corpus/*.txt"}
  max_length: 128                     # plain text is packed into samples of this many tokens
  val_fraction: 0.002

optimizer:
  name: adamw
  lr: 1e-4
  groups:
    - {match: "*", max_ndim: 1, weight_decay: 0}  # none on biases and norms
schedule: {name: linear, warmup: 10%}

train:
  steps: 100
  batch_size: 8
  eval_every: 25
  max_grad_norm: 1
