# The demo student's last stage: rollouts past its window, so that it learns to hold on.
extends: demo-muon

distill:
  steps: 600
  optimizer: {lr: 0.00015, warmup: 45}
  guidance: 3
  shift: 10
  rollout_frames: 15
  forward_kl: {weight: 0}
