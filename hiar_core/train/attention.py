"""Attention for passes that may record gradients."""

from functools import partial

from torch import Tensor

from ..config import SamplerConfig
from ..sampling.kv_cache import block_causal
from ..wan.attention import SDPA, Kernel
from ..wan.transformer import Attend, full_attention

SHORT_KEYS = 512
"""Up to this many keys, the fused backward pass on a CPU is slower than plain matrix products."""


def _with_quick_backward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not (q.requires_grad and q.is_cpu and k.shape[1] <= SHORT_KEYS):
        return SDPA.run(q, k, v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v).transpose(1, 2)


TRAINING = Kernel("training", _with_quick_backward)
BIDIRECTIONAL: Attend = partial(full_attention, kernel=TRAINING)


def causal(config: SamplerConfig) -> Attend:
    return block_causal(config, TRAINING)
