# The demo model, on a CPU. docs/demo.md has the commands that made the shipped weights.
size: [64, 64]
frames: 9
vae: demo
text_encoder: demo
negative_prompt: ""
prompts: python:hiar_core.demo.world.PROMPTS
videos: python:hiar_core.demo.world.clip
count: 6144
sampler: {window_frames: 9}

finetune:
  name: demo-teacher
  licence: Apache-2.0
  architecture: {dim: 128, ffn_dim: 256, layers: 4, head_dim: 64, text_dim: 16, text_len: 2}
  steps: 11000
  batch: 16
  micro_batch: 16
  optimizer:
    {name: muon, lr: 0.006, betas: [0.9, 0.99], weight_decay: 0.03, clip: 1, warmup: 100, decay: linear}
  shift: 3
  prompt_dropout: 0.05
  first_frame: 0.15
  solver: {steps: 16, guidance: 3}
  activation_checkpointing: false
  save_every: 1000
  snapshot_every: 1000
  export_dtype: float16
  monitor: {every: 0}

trajectories:
  teacher: demo-teacher
  count: 512
  micro_batch: 32
  solver: {steps: 16, guidance: 1}

init:
  name: demo-init
  model: demo-teacher
  steps: 1500
  batch: 16
  micro_batch: 16
  optimizer: {name: muon, lr: 0.002, betas: [0.9, 0.99], clip: 1, warmup: 30, decay: linear}
  first_frame: 0.25
  activation_checkpointing: false
  save_every: 500
  monitor: {every: 0}

# As it stands this goes on training the shipped student, so it runs with nothing prepared.
distill:
  name: demo
  model: demo
  teacher: demo-teacher
  critic: demo-teacher
  steps: 1800
  batch: 8
  micro_batch: 8
  optimizer: {lr: 0.00006, betas: [0, 0.999], decay: linear}
  critic_optimizer: {lr: 0.0005, betas: [0, 0.999]}
  critic_steps: 3
  guidance: 2
  # At low noise this small teacher erases a faint ball, and a student scored there learns to
  # draw none.
  shift: 8
  forward_kl: {make: 32, solver: {steps: 16, guidance: 1}}
  activation_checkpointing: false
  save_every: 300
  export_dtype: float16
  monitor: {every: 0}
