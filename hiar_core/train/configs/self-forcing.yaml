# Self-Forcing: the student rolls out block by block under clean context.
sampler: {context: clean}

trajectories:
  teacher: wan-1.3b
  solver: {steps: 48, shift: 5, guidance: 6}
  count: 16000
  precision: tf32

init:
  model: wan-1.3b
  steps: 3000
  batch: 128

distill:
  model: ode-init
  teacher: wan-14b
  critic: wan-1.3b
  steps: 600
  optimizer: {lr: 2.0e-6, betas: [0, 0.999]}
  critic_optimizer: {lr: 4.0e-7, betas: [0, 0.999]}
  guidance: 4
  ema: 0.99
  ema_start: 200
  save_every: 50
  forward_kl: {weight: 0}

finetune:
  model: wan-1.3b
  causal: true
  weighting: bell
