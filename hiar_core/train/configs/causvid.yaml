# CausVid: the student denoises real video in one causal pass, with a timestep a block.
extends: self-forcing
sampler: {timesteps: [1000, 757, 522]}

trajectories:
  solver: {steps: 50, shift: 8}
  count: 1500

distill:
  model: null # the result of `init causvid`
  teacher: wan-1.3b
  student_input: videos
  steps: 1000
  optimizer: {betas: [0.9, 0.999]}
  critic_optimizer: {lr: 2.0e-6, betas: [0.9, 0.999]}
  guidance: 4.5
  shift: 8
  ema: 0
  save_every: 200
