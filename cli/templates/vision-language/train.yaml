# Teach a model to answer about pictures, with LoRA. Afterwards: mpt chat RUN --image images/01.png
name: pictures
model: {hf: HuggingFaceTB/SmolVLM-256M-Instruct, lora: {targets: all-linear}}  # a 520 MB download
data:
  train: signs.jsonl  # conversations with image parts. A list of paths in `images` works too
  val_fraction: 0.15
  # One small tile for each picture. Remove this for photographs, and with any other model.
  processor_args: {do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}
optimizer: {lr: 1e-3}
train: {epochs: 3, batch_size: 6, max_grad_norm: 1, eval_at_start: true}
