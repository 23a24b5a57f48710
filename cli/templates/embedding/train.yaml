# Teach an encoder to place each question near its answer. Afterwards: mpt predict RUN pairs.csv
name: embedder
model:
  hf: sentence-transformers/all-MiniLM-L6-v2  # a hub name or a folder; this one is a 90 MB download
data:
  train: pairs.csv  # model-written examples of anchor and positive, with any number of negatives
  val_fraction: 0.25
optimizer: {lr: 2e-5}
# The other answers in a batch are each question's negatives, so larger batches teach more.
train: {epochs: 4, batch_size: 8, eval_at_start: true}
