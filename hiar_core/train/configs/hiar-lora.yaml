# One 24 GB GPU. No paper gives these learning rates, and they are not tuned on the real weights.
extends: hiar

distill:
  model: hiar
  teacher: wan-1.3b
  lora_rank: 32
  steps: 1000
  batch: 1
  optimizer: {lr: 1.0e-5}
  critic_optimizer: {lr: 2.0e-6}
  ema_start: 100
  forward_kl: {make: 64}

finetune:
  causal: false
  weighting: none
  lora_rank: 32
  batch: 1
  optimizer: {lr: 1.0e-4, warmup: 20}
