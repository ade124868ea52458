size: [16, 16]
frames: 4
vae: demo
text_encoder: demo
negative_prompt: ""
device: cpu
precision: float32
sampler: {block_frames: 2, window_frames: 4}
prompts: prompts.txt
videos: python:hiar_core.demo.world.clip
count: 2
trajectories: {teacher: model.safetensors, solver: {steps: 4}}
finetune:
  name: small
  model: model.safetensors
  videos: clips
  lora_rank: 2
  causal: true
  steps: 1
  batch: 2
  optimizer: {lr: 0.01}
  solver: {steps: 2, guidance: 1}
  monitor: {every: 0}
