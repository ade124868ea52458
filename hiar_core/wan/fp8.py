"""FP8 linears, which are lossy: through torchao, or as tensors for ComfyUI's own layers."""

from collections.abc import Iterable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from .quantisation import with_layer_formats
from .transformer import WanTransformer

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


def scaled_fp8(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A state dict in ComfyUI's fp8-scaled layout, in which the same linears are FP8.

    ComfyUI's own fp8 option would also round the norms, the modulation and the time embedding.
    """
    tensors, layers = {}, {}
    for name, weight in weights:
        layer = name.removesuffix(".weight")
        if name.startswith("blocks.") and weight.ndim == 2 and not layer.endswith(ONCE_A_PROMPT):
            largest = weight.abs().max().float().clamp(min=1e-12)
            scale = largest / torch.finfo(torch.float8_e4m3fn).max
            weight = (weight.float() / scale).to(torch.float8_e4m3fn)
            tensors[f"{layer}.weight_scale"], layers[layer] = scale, {"format": "float8_e4m3fn"}
        tensors[name] = weight
    return with_layer_formats(tensors, layers)
