"""Our forward pass over the layers of another implementation that uses Wan's names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .transformer import Architecture, WanTransformer, empty_model


def transformer_over(
    other: nn.Module,
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    is_quantised: Callable[[nn.Module], bool],
) -> WanTransformer:
    """A transformer that calls the layers of `other`, with whatever patches or offloading they do.

    The patch embedding is given float32, which ComfyUI keeps it in. Quantised linears are given
    two-dimensional inputs, since ComfyUI's silently dequantise for more than three dimensions.
    """
    model = empty_model(architecture)
    model.compute_dtype, model.compute_device = dtype, device
    for name, module in list(model.named_modules()):
        if hasattr(module, "modulation"):
            values = other.get_submodule(name).modulation.to(device, dtype)
            module.modulation = nn.Parameter(values, requires_grad=False)  # type: ignore[arg-type]
        elif hasattr(module, "weight"):
            leaf = other.get_submodule(name)
            model.set_submodule(name, _Flattened(leaf) if is_quantised(leaf) else leaf)
    model.patch_embedding = _InFloat32(other.get_submodule("patch_embedding"))
    return model


class _Wrapper(nn.Module):
    def __init__(self, leaf: nn.Module) -> None:
        super().__init__()
        self.leaf = leaf


class _InFloat32(_Wrapper):
    def forward(self, x: Tensor) -> Tensor:
        return self.leaf(x.float())


class _Flattened(_Wrapper):
    def forward(self, x: Tensor) -> Tensor:
        return self.leaf(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
