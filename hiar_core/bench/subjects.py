"""What is timed: networks with seeded weights, which take as long as trained ones."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from ..base.devices import without_weights
from ..wan.tiny_vae import TinyDecoder
from ..wan.transformer import Architecture, WanTransformer, empty_model
from ..wan.vae import WanVAE


def _seeded(module: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Scaled so that activations keep about unit size."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, empty in module.state_dict().items():
        values = torch.randn(empty.shape, generator=generator, device=device)
        if name.endswith(("bias", "modulation")):
            values = values / 10
        elif empty[0].numel() == 1:  # a norm's gain
            values = 1 + values / 10
        else:
            values = values / empty[0].numel() ** 0.5
        tensors[name] = values.to(dtype)
    return tensors


def seeded_transformer(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> WanTransformer:
    model = empty_model(architecture).requires_grad_(False)
    model.load_state_dict(_seeded(model, device, dtype), assign=True)
    return model


def seeded_decoder(tiny: bool, device: torch.device, dtype: torch.dtype) -> WanVAE | TinyDecoder:
    with without_weights():
        decoder = TinyDecoder() if tiny else WanVAE()
    return decoder.from_tensors(_seeded(decoder, device, dtype), device, dtype)


def seeded_text(architecture: Architecture) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(
        1, min(64, architecture.text_len), architecture.text_dim, generator=generator
    )


class SleepingTransformer(WanTransformer):
    """Computes nothing and takes `seconds` a latent frame, so only the scheduler is measured."""

    def __init__(self, seconds: float) -> None:
        super().__init__(Architecture(dim=16, ffn_dim=16, layers=1, head_dim=16, text_dim=16))
        self.seconds = seconds

    def forward(self, latents: Tensor, *args: Any, skip: int = 0, **kwargs: Any) -> Tensor:  # type: ignore[override]
        time.sleep(self.seconds * latents.shape[2])
        return latents[:, :, skip:]
