# HiAR: the student rolls out step by step under matched context, with the forward-KL loss.
extends: self-forcing
sampler: {context: matched}

distill:
  steps: 20000
  critic_optimizer: {lr: 3.0e-7}
  save_every: 100
  forward_kl: {weight: 0.1, steps: 1, attention: bidirectional}
