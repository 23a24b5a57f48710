# Give each text a number. Afterwards: mpt predict RUN reviews.csv
name: scorer
model:
  hf: sentence-transformers/all-MiniLM-L6-v2  # a hub name or a folder; this one is a 90 MB download
data:
  train: reviews.csv  # model-written and model-labelled: text, and a label from -1 (angry) to 1 (happy)
  val_fraction: 0.25
optimizer: {lr: 2e-4}
schedule: {name: linear, warmup: 10%}
train: {epochs: 10, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
