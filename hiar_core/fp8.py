"""FP8 linears, through torchao. Lossy."""

from importlib.util import find_spec

import torch
from torch import nn

from .wan.transformer import WanTransformer

ONCE_A_PROMPT = ("cross_attn.k", "cross_attn.v")
"""Linears that stay exact: they run too seldom for FP8 to save anything."""


def why_no_fp8(device: torch.device, dtype: torch.dtype) -> str | None:
    """What stands in the way on this device, if anything."""
    needed = (9, 4) if torch.version.hip else (8, 9)
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < needed:
        return "FP8 linears need an RTX 40 series, an H100, an MI300 or a newer GPU"
    if dtype != torch.bfloat16:
        return "FP8 linears need bfloat16"
    if find_spec("torchao") is None:
        return "FP8 linears need torchao: pip install torchao"
    return None


def quantise(model: WanTransformer) -> None:
    """Change the model in place, so that the linears that run in every pass multiply in FP8.

    Scales are per tensor, because per-row kernels are not built on Windows.
    """
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerTensor, quantize_

    def runs_every_pass(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and not name.endswith(ONCE_A_PROMPT)

    # Left to itself, torchao changes Inductor's settings for the whole process.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerTensor(), set_inductor_config=False
    )
    quantize_(model.blocks, config, filter_fn=runs_every_pass)
