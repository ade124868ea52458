"""Seeded transformers, and the error measure that the tests share."""

import torch
from reference import seeded

from hiar_core.wan.transformer import Architecture, WanTransformer


def seeded_model(size=seeded.TINY, salt=0, dtype=torch.float32):
    with torch.device("meta"):
        model = WanTransformer(Architecture(**size))
    model.load_state_dict(seeded.weights(**size, salt=salt), assign=True)
    return model.to(dtype).requires_grad_(False)


def small_model(seed=0, **changes):
    """Quick enough for thousands of passes. Its text is [B, up to 8, 16]."""
    size = {"dim": 32, "ffn_dim": 48, "layers": 2, "head_dim": 16, "text_dim": 16, "text_len": 8}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return WanTransformer(Architecture(**size | changes)).requires_grad_(False)


def small_text(seed=0, batch=1):
    return seeded.normal("text", (batch, 5, 16), seed)


def relative_error(ours, expected):
    return float((ours.double().cpu() - expected.cpu()).norm() / expected.double().norm())
