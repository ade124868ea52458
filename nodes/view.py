"""The host's Wan model, seen as our transformer: its own layers under our forward pass."""

from collections.abc import Iterator

import torch
from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor, nn

from ..hiar_core.geometry import CHANNELS
from ..hiar_core.wan.transformer import Architecture, WanTransformer, empty_model

_PLAIN_CLASSES = ("WanModel", "CausalWanModel")
_HOOKS = ("patches", "patches_replace", "optimized_attention_override", "ar_config")


def architecture_of(model: ModelPatcher) -> Architecture:
    """Refuses all but Wan 2.1 text to video."""
    wan = getattr(model.model, "diffusion_model", None)
    if not (
        isinstance(wan, WanModel)
        and type(wan).__name__ in _PLAIN_CLASSES
        and (wan.model_type, wan.in_dim, wan.ref_conv) == ("t2v", CHANNELS, None)
    ):
        name = type(getattr(model.model, "model_config", model.model)).__name__
        raise ValueError(
            f"this MODEL is {name}, but the HiAR nodes run causal Wan 2.1 text-to-video models, "
            "not I2V, VACE or other variants. Load one such as hiar.pt with HiAR Load Model."
        )
    return Architecture(
        dim=wan.dim,
        ffn_dim=wan.ffn_dim,
        layers=len(wan.blocks),
        head_dim=wan.dim // wan.num_heads,
        text_dim=wan.text_dim,
        text_len=wan.text_len,
    )


def compute_dtype(model: ModelPatcher) -> torch.dtype:
    return model.get_model_object("manual_cast_dtype") or model.model.get_dtype()


def check_loras(model: ModelPatcher) -> None:
    """The host would log a page of errors for a LoRA of another width, and sample without it."""
    for key, patches in model.patches.items():
        layer = model.get_model_object(key.rpartition(".")[0])
        for _, adapter, *_ in patches:
            if isinstance(adapter, LoRAAdapter) and hasattr(layer, "in_features"):
                up, down = adapter.weights[:2]
                made_for = (down.shape[1], up.shape[0])
                if made_for != (layer.in_features, layer.out_features):
                    raise ValueError(
                        f"a LoRA on this MODEL was made for another size of Wan: its {key} takes "
                        f"{made_for[0]} channels to {made_for[1]}, and the model's takes "
                        f"{layer.in_features} to {layer.out_features}. Remove that LoRA."
                    )


def ignored_patches(model: ModelPatcher) -> Iterator[str]:
    """Notices about what a user put on the MODEL to no effect."""
    options = model.model_options
    hooked = any(options["transformer_options"].get(name) for name in _HOOKS)
    wrapped = any(any(keyed.values()) for keyed in model.wrappers.values())
    if hooked or wrapped or "model_function_wrapper" in options:
        yield "This MODEL carries patches for the stock samplers; only its LoRAs apply here."
    while parent := model.parent:
        counts = [sum(map(len, each.patches.values())) for each in (model, parent)]
        if model.patches_uuid != parent.patches_uuid and counts[0] == counts[1]:
            yield "A LoRA matched no layer. Choose it as merge_lora in HiAR Load Model instead."
            return
        model = parent


def view_of(model: ModelPatcher) -> WanTransformer:
    """Call after every `load_models_gpu`, which may replace parameters."""
    wan = model.model.diffusion_model
    view = empty_model(architecture_of(model))
    view.compute_dtype, view.compute_device = compute_dtype(model), model.load_device
    for name, module in list(view.named_modules()):
        if hasattr(module, "modulation"):
            values = wan.get_submodule(name).modulation.to(view.device, view.dtype)
            module.modulation = nn.Parameter(values, requires_grad=False)
        elif hasattr(module, "weight"):
            leaf = wan.get_submodule(name)
            view.set_submodule(name, _Rows(leaf) if _multiplies_quantised(leaf) else leaf)
    view.patch_embedding = _Float32(wan.patch_embedding)
    return view


def _multiplies_quantised(leaf: nn.Module) -> bool:
    quantised = getattr(leaf, "layout_type", None) is not None
    return quantised or type(leaf).__qualname__ == "fp8_ops.Linear"


class _Float32(nn.Module):
    def __init__(self, leaf: nn.Module) -> None:
        super().__init__()
        self.leaf = leaf

    def forward(self, x: Tensor) -> Tensor:
        return self.leaf(x.float())


class _Rows(nn.Module):
    """The host's quantised linears silently dequantise for an input of over three dimensions."""

    def __init__(self, leaf: nn.Module) -> None:
        super().__init__()
        self.leaf = leaf

    def forward(self, x: Tensor) -> Tensor:
        return self.leaf(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
