# The demo teacher made causal on the world's own clips.
extends: demo

finetune:
  name: demo-causal
  architecture: null
  model: demo-teacher
  causal: true
  steps: 3000
  optimizer: {lr: 0.003, warmup: 30}
  shift: 2.5
  prompt_dropout: 0
  solver: {guidance: 1}
  first_frame: 0.25
  snapshot_every: 0
