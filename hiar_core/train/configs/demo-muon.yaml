# The distillation behind the shipped student and the comparisons. Muon needs torch 2.9.
extends: demo

distill:
  optimizer: {name: muon, lr: 0.0002}
  critic_optimizer: {name: muon, lr: 0.0007}
