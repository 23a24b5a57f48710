# Teach a model to answer about pictures, with LoRA. Afterwards: mpt chat RUN --image images/01.png
name: pictures
model: {hf: HuggingFaceTB/SmolVLM-256M-Instruct, lora: {targets: all-linear}}  # a 520 MB download
data:
  train: signs.jsonl  # conversations with image parts. A list of paths in `images` works too
  val_fraction: 0.15
  processor_args: {do_image_splitting: false}  # one tile for each picture; remove this for large ones
optimizer: {lr: 1e-3}
train: {epochs: 1, batch_size: 3, max_grad_norm: 1, eval_at_start: true}
