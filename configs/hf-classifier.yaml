# A text classifier. Records with a label select the task, and their labels name the classes.
# It needs `pip install ".[hf]"` in mpt's clone, and downloads the model (270 MB).
model:
  hf: distilbert/distilbert-base-uncased
  freeze: ["distilbert.embeddings.*"]

data:
  train:
    path: sample-data/reviews.jsonl  # a few model-written records, to show the format
    fields: {text: review, label: verdict}
  val_fraction: 0.25

optimizer: {name: adamw, lr: 5e-5}

train:
  epochs: 6
  batch_size: 8

checkpoint:
  best: {metric: val_accuracy, mode: max}
