# plain.py's main(), as a config. docs/porting.md explains it.
model: plain.py:Speller

data:
  train: {target: plain.py:names, args: {split: train}}
  val: {target: plain.py:names, args: {split: val}}
  collate: plain.py:collate

step: port.py:step

optimizer: {name: adamw, lr: 1e-2}
schedule: cosine

train:
  epochs: 4
  batch_size: 64
  max_grad_norm: 1
