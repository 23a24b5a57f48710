name: shapes  # a small residual network with augmentation, on shapes that images.py draws
model: {target: resnet.py:ResNet, args: {classes: 4, width: 16}}  # to fine-tune, add init_from: runs/earlier
data:
  train: {target: images.py:Shapes, args: {size: 4000, augment: true}}
  val: {target: images.py:Shapes, args: {size: 500, seed: 1}}
loss: {target: torch.nn.functional:cross_entropy, args: {label_smoothing: 0.1}}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5e-4, groups: [{match: "*", max_ndim: 1, weight_decay: 0}]}  # no decay on biases and norms
schedule: {name: cosine, warmup: 10%}
train: {epochs: 3, batch_size: 64}
checkpoint: {best: {metric: val_accuracy}}
