"""Attention from plain matrix products, for CPUs that multiply in bfloat16 without AMX.

On those PyTorch's fused kernel reaches a quarter of the rate of its own matmul.
"""

import itertools

import torch
from torch import Tensor

QUERY_TILE, KEY_TILE = 1280, 1536  # a tile of scores stays in the processor's cache
FEWEST_SCORES = 100_000  # with fewer scores a head, the calls cost more than they save


def suits_this_cpu() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [B, tokens, heads, head_dim]."""
    result = q.new_empty(q.shape)
    for item, head in itertools.product(range(len(q)), range(q.shape[2])):
        queries, keys, values, out = (x[item, :, head] for x in (q, k, v, result))
        for rows, target in zip(queries.split(QUERY_TILE), out.split(QUERY_TILE), strict=True):
            target.copy_(_rows(rows.contiguous(), keys.split(KEY_TILE), values.split(KEY_TILE)))
    return result


def _rows(q: Tensor, keys: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Tensor:
    # A large score rounded to bfloat16 would be off by percents after exp. So the scores are
    # worked out twice, the second time with each row's largest taken off inside the product's
    # float32 sum: those that carry weight are then near zero, where rounding is fine.
    scale = q.shape[1] ** -0.5
    shift = torch.stack([(q @ k.T).amax(1, keepdim=True) for k in keys]).amax(0) * -scale
    total, weight = torch.zeros_like(q, dtype=torch.float32), torch.zeros_like(shift).float()
    for k, v in zip(keys, values, strict=True):
        scores = torch.addmm(shift, q, k.T, alpha=scale).exp_()
        total += scores @ v
        weight += scores.sum(1, keepdim=True)
    return total / weight
