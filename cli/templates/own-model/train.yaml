# Your own model and data, from the files beside this one.
# Override any key on the command line: mpt train train.yaml optimizer.lr=1e-3
model:
  target: net.py:Net
  args: {width: 64}

data:
  train: {target: data.py:spirals, args: {size: 6000}}
  val_fraction: 0.1

loss: cross_entropy  # or mse, l1, bce, or your own: net.py:my_loss

optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup: 5%}

train:
  epochs: 10
  batch_size: 128  # of all workers together

# By default mpt uses every GPU, or else the CPU, each in its fastest safe precision. To choose:
# distributed:
#   workers:
#     - {device: "cuda:0", precision: bf16}
#     - {device: "cuda:1", precision: fp16}
