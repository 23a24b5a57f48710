# Find the names in a text, with a tag for each word. Afterwards: mpt predict RUN bookings.jsonl
name: entities
model:
  hf: sentence-transformers/all-MiniLM-L6-v2  # a hub name or a folder; this one is a 90 MB download
data:
  train: bookings.jsonl  # model-written and model-labelled: tokens, and a tag for each
  val_fraction: 0.25
optimizer: {lr: 5e-4}
schedule: {name: linear, warmup: 10%}
train: {epochs: 10, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
