# LoRA on conversations. Only the assistant's tokens count in the loss.
# It needs `pip install ".[hf]"` in mpt's clone, and downloads the model (350 MB).
model:
  hf: distilbert/distilgpt2
  lora: {rank: 8, alpha: 16, targets: [c_attn, c_fc]}

data:
  train: {path: sample-data/chats.jsonl}  # a few model-written records, to show the format
  val_fraction: 0.15
  # A chat model brings its own template, and needs no such key.
  chat_template: >-
    {% for message in messages %}{{ message.role }}:{{ '\n' + message.content + eos_token }}{% endfor %}
    {%- if add_generation_prompt %}assistant:{{ '\n' }}{% endif %}

optimizer: {name: adamw, lr: 2e-3, weight_decay: 0}

train:
  epochs: 4
  batch_size: 8
