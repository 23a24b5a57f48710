# A small GPT learns Python from the standard library's own source, byte by byte.
# No download and no GPU; about a minute on two cores.
model:
  name: gpt
  args: {width: 96, depth: 2}

data:
  train: stdlib_text.py:source_files
  max_length: 64
  val_fraction: 0.005

optimizer: {name: adamw, lr: 5e-3}
schedule: {name: cosine, warmup: 5%, min_lr_ratio: 0.1}

train:
  steps: 800
  batch_size: 32  # of both workers together
  eval_every: 25%
  max_grad_norm: 1

precision:
  scaler:
    growth_interval: 50  # far below the usual 2000, so that a minute shows the scale rise and back off

distributed:
  policy: balanced  # shares of each batch by measured speed; the maths stays one device's
  workers:
    - {device: cpu, precision: fp32}
    - {device: cpu, precision: fp16}  # emulated on most CPUs, so it is slower and gets a smaller share
