# Teach an encoder-decoder to rewrite a text. Afterwards: mpt predict RUN orders.csv
name: rewriter
model:
  hf: google-t5/t5-small  # a hub name or a folder; this one is a 240 MB download
data:
  train: orders.csv  # made-up examples of prompt and completion
  val_fraction: 0.15
optimizer: {lr: 5e-4}
train: {epochs: 4, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
