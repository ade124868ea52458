"""A checkpoint as a standard MODEL, built by the host from tensors that we have cleaned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comfy.ops
import comfy.sd
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..hiar_core.checkpoints import Card, Checkpoint, read_checkpoint
from ..hiar_core.checkpoints.checkpoint import UNKNOWN
from ..hiar_core.checkpoints.quantisation import dequantised, with_layer_formats
from ..hiar_core.fp8 import ONCE_A_PROMPT

ORIGIN = "hiar"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]  # the host itself would put float16 first


@dataclass(frozen=True)
class Origin:
    """What a MODEL's tensors can't say. It travels with every clone, as an attachment."""

    card: Card = UNKNOWN
    description: str = "a model of unknown settings"
    refusal: str | None = None
    """Why no policy can make this model run rightly."""
    fast: bool = False
    draft: Callable[[Tensor], Tensor] | None = None
    """For latents that are not Wan's: one block [1, 16, F, h, w] to uint8 [frames, H, W, 3]."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, **fields: Any) -> "Origin":
        refusal = checkpoint.refusal() if checkpoint.preset else None
        return cls(checkpoint.card, checkpoint.describe(), refusal, **fields)


def origin_of(model: ModelPatcher) -> Origin:
    """Our loader's record or, after the stock loader, what the file itself shows."""
    if origin := model.get_attachment(ORIGIN):
        return origin
    reload = model.cached_patcher_init
    if reload and reload[0] is comfy.sd.load_diffusion_model:
        try:
            return Origin.of(read_checkpoint(Path(reload[1][0])))
        except ValueError:  # the host reads more formats than we do
            pass
    return Origin()


def host_model(
    read: Callable[[], Checkpoint], origin: Origin, fp8: bool = False, disable_dynamic: bool = False
) -> ModelPatcher:
    """The MODEL keeps `read`, for copies, and no Checkpoint, whose pages would stay in RAM."""
    checkpoint, device = read(), model_management.get_torch_device()
    stored = model_management.unet_dtype(device, supported_dtypes=DTYPES)
    compute = model_management.unet_manual_cast(stored, device, DTYPES) or stored
    options: dict[str, Any] = {"dtype": stored}
    if fp8:
        tensors = _in_fp8(checkpoint, compute)
        mixed = SimpleNamespace(quant_config={"mixed_ops": True})
        options["custom_operations"] = comfy.ops.pick_operations(
            compute, compute, device, model_config=mixed
        )
    elif checkpoint.loras:
        tensors = dict(checkpoint.weights(dtype=compute))
    else:
        tensors = dict(dequantised(checkpoint.tensors, compute))
    model = comfy.sd.load_diffusion_model_state_dict(
        tensors, options, checkpoint.metadata, disable_dynamic=disable_dynamic
    )
    if model.model.manual_cast_dtype is not None:
        model.model.manual_cast_dtype = compute
    model.cached_patcher_init = (host_model, (read, origin, fp8))
    model.set_attachments(ORIGIN, origin)
    return model


def _in_fp8(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Tensor]:
    """Only the linears that run in every pass, each with a scale: the host's own fp8 option
    would also round the norms, the modulation and the time embedding."""
    tensors, layers = {}, {}
    for name, weight in checkpoint.weights(dtype=dtype):
        layer = name.removesuffix(".weight")
        once_a_prompt = layer.endswith(ONCE_A_PROMPT)
        if name.startswith("blocks.") and weight.ndim == 2 and not once_a_prompt:
            largest = weight.abs().max().float().clamp(min=1e-12)
            scale = largest / torch.finfo(torch.float8_e4m3fn).max
            weight = (weight.float() / scale).to(torch.float8_e4m3fn)
            tensors[f"{layer}.weight_scale"], layers[layer] = scale, {"format": "float8_e4m3fn"}
        tensors[name] = weight
    return with_layer_formats(tensors, layers)
