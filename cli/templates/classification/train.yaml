# Sort texts into classes. Afterwards: mpt predict RUN tickets.csv
name: classifier
model:
  hf: sentence-transformers/all-MiniLM-L6-v2  # a hub name or a folder; this one is a 90 MB download
data:
  train: tickets.csv  # model-written and model-labelled. For other columns: {path: a.csv, fields: {text: body}}
  val_fraction: 0.25
optimizer: {lr: 2e-4}
schedule: {name: linear, warmup: 10%}
train: {epochs: 6, batch_size: 8, eval_at_start: true}
