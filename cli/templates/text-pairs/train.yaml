# Teach a reranker which passages answer a question. Afterwards: mpt predict RUN passages.csv
name: reranker
model:
  hf: cross-encoder/ms-marco-MiniLM-L6-v2  # a 90 MB download. It keeps its head, which gives one score
data:
  train: passages.csv  # model-written and model-labelled: text, text_pair and label
  val_fraction: 0.25
optimizer: {lr: 5e-5}
schedule: {name: linear, warmup: 10%}
train: {epochs: 4, batch_size: 8, max_grad_norm: 1, eval_at_start: true}
