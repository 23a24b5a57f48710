# Sort images into classes. Afterwards: mpt predict RUN images
name: image-classification
model:
  hf: microsoft/resnet-50  # a hub name or a folder; this one is a 100 MB download
data:
  train: images  # a folder for each class
  val_fraction: 0.25
  image_size: 64  # remove this for the model's own size, as photographs need
optimizer: {lr: 5e-4}
train: {epochs: 6, batch_size: 9, eval_at_start: true}
