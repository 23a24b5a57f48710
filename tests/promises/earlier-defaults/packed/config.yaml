name: q
seed: 0
workdir: /project
model:
  target: null
  name: null
  hf: /project/nf4
  args: {}
  init_from: null
  freeze: []
  lora:
    rank: 8
    alpha: 16.0
    dropout: 0.0
    targets: []
    modules_to_save: []
  quantize: null
  task: auto
  dpo: null
  revision: null
  trust_remote_code: false
data:
  train:
    path: /project/texts.jsonl
    hf: null
    subset: null
    revision: null
    split: null
    labels: null
    format: auto
    fields:
      text: text
      label: label
      prompt: prompt
      completion: completion
      messages: messages
      conversations: null
      instruction: null
      output: null
      system: null
      chosen: null
      rejected: null
      anchor: null
      positive: null
      negative: null
      image: null
      input: null
      target: null
    pack: null
    ignore: null
    delimiter: null
    quoted: null
  val: null
  val_fraction: 0.0
  collate: null
  val_collate: null
  shuffle: true
  sample_weights: null
  drop_last: false
  loader_workers: 0
  max_length: null
  chat_template: null
  train_on: assistant
  image_size: null
  augment: true
loss: null
step: null
batch_loss: null
eval_step: null
metrics: null
preview: null
optimizer:
  name: sgd
  target: null
  args: {}
  lr: 0.5
  groups: []
schedule:
  name: constant
  target: null
  args: {}
  warmup: null
  min_lr_ratio: 0.0
  factor: 0.1
  patience: 10
ema: null
train:
  epochs: null
  steps: 2
  batch_size: 64
  micro_batch_size: auto
  micro_batch_tokens: auto
  min_micro_batch_size: auto
  eval_batch_size: auto
  eval_every: epoch
  eval_at_start: false
  max_grad_norm: null
  clip_value: null
  max_time: null
  early_stopping: null
  compile: false
  fast_path: true
  channels_last: auto
precision:
  mode: fp32
  fp32_ops:
  - loss
  - softmax
  - layer_norm
  - batch_norm_stats
  fp32_modules: []
  cast_model: null
  gradient_checkpointing: null
  scaler:
    strategy: dynamic
    initial_scale: 65536.0
    growth_factor: 2.0
    backoff_factor: 0.5
    growth_interval: 2000
    min_scale: 1.0
    max_scale: 16777216.0
    max_consecutive_overflows: 5
  max_skipped_steps: 50
  tf32: false
  fp32_validation: true
  diagnose: true
distributed:
  policy: balanced
  workers:
  - device: cpu
    precision: null
    micro_batch_size: null
    memory: null
    threads: 1
    slowdown: 1.0
  sharding: auto
  offload: auto
  backend: auto
  timeout: 10min
  max_restarts: 0
  sync_delay: 0s
  shared_memory: true
  bucket_cap_mb: null
  el_che:
    average: weights
    local_batch: share
    anchor: auto
    max_anchor: 200
    overhead_target: 0.1
    max_batch_diff: null
    speed_hint: null
    overlap: auto
    drift_guard: true
checkpoint:
  every: 10min
  keep: 1
  best:
    metric: val_loss
    mode: min
log:
  statistics: true
  answers: 0
  tensorboard: false
  wandb: false
  mlflow: false
  target: null
