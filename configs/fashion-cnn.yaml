# The built-in cnn on Fashion-MNIST: over 90% test accuracy in two epochs.
# The paths are those of Debian's and Ubuntu's package: apt install dataset-fashion-mnist
model:
  name: cnn

data:
  # Each labels file is found beside its images.
  train: {path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz}
  val: {path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz}

optimizer: {name: adamw, lr: 3e-3}
schedule: {name: cosine, warmup: 5%}

train:
  epochs: 2
  batch_size: 128

distributed:
  workers: 2  # also try distributed.policy=el-che, or precision.mode=fp16
