# The built-in mlp on Fashion-MNIST, rehearsing a fast card beside one that is 2.3 times slower.
# With many weights and little compute, a sync at every batch dominates. That is the case for el-che.
base: fashion-cnn.yaml

model:
  name: mlp

optimizer:
  lr: 1e-3

distributed:
  policy: el-che  # compare with distributed.policy=balanced, and with ddp
  workers:
    - {device: cpu}
    - {device: cpu, slowdown: 2.3}
