name: train
seed: 0
workdir: /project
model:
  target: /project/job.py:net
  name: null
  hf: null
  args: {}
  init_from: null
  freeze:
  - 0.bias
  lora: null
  task: auto
  revision: null
  trust_remote_code: false
data:
  train:
    target: /project/job.py:samples
    args: {}
  val:
    target: /project/job.py:samples
    args: {}
  val_fraction: 0.0
  collate: null
  val_collate: null
  shuffle: false
  drop_last: false
  loader_workers: auto
  max_length: null
  chat_template: null
  train_on: assistant
loss: null
step: null
eval_step: null
metrics: null
preview: null
optimizer:
  momentum: 0.9
  name: sgd
  target: null
  args: {}
  lr: 0.1
  groups: []
schedule:
  name: constant
  target: null
  args: {}
  warmup: null
  min_lr_ratio: 0.0
ema:
  decay: 0.9
  every: 1
train:
  epochs: 1
  steps: null
  batch_size: 8
  micro_batch_size: auto
  min_micro_batch_size: auto
  eval_batch_size: auto
  eval_every: epoch
  max_grad_norm: null
  clip_value: null
  max_time: null
  compile: false
  channels_last: auto
precision:
  mode: fp32
  fp32_ops:
  - loss
  - softmax
  - layer_norm
  - batch_norm_stats
  fp32_modules: []
  cast_model: false
  gradient_checkpointing: false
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
  policy: ddp
  workers: 2
  timeout: 10min
  max_restarts: 0
  sync_delay: 0s
  shared_memory: true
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
  keep: 2
  best:
    metric: val_loss
    mode: min
log:
  statistics: true
  tensorboard: false
