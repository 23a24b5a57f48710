# Give each text any number of labels. Afterwards: mpt predict RUN tickets.jsonl
name: tagger
model:
  hf: sentence-transformers/all-MiniLM-L6-v2  # a hub name or a folder; this one is a 90 MB download
data:
  train: tickets.jsonl  # model-written and model-labelled: text, and a label that is a list
  val_fraction: 0.25
optimizer: {lr: 5e-4}
schedule: {name: linear, warmup: 10%}
train: {epochs: 15, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
