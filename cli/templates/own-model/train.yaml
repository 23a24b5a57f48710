# Your own model and data, from the files beside this one. To override a key: mpt train train.yaml seed=1
name: net
model: {target: net.py:Net, args: {width: 64}}
data: {train: {target: data.py:spirals, args: {size: 6000}}, val_fraction: 0.1}
loss: cross_entropy  # or mse, l1, bce, or your own: net.py:my_loss
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup: 5%}
train: {epochs: 10, batch_size: 128}  # the batch of all workers together
# mpt uses every GPU, or else the CPU. To choose: distributed: {workers: [{device: "cuda:0", precision: bf16}]}
