"""The demo's vocabulary and codec, in the shapes that stock nodes expect of a CLIP and a VAE."""

from typing import Any

import torch
from torch import Tensor

from ..hiar_core.parts import load_codec, load_text_encoder
from ..hiar_core.render import encode_frames
from .latents import WAN_FORMAT
from .videos import as_bytes


class DemoClip:
    def __init__(self) -> None:
        self._encode = load_text_encoder("demo")

    def tokenize(self, text: str) -> str:
        return text

    def encode_from_tokens_scheduled(self, tokens: str) -> list[list[Any]]:
        return [[self._encode([tokens]), {}]]


class DemoVAE:
    device, vae_dtype = torch.device("cpu"), torch.float32

    def __init__(self) -> None:
        self._codec = load_codec("demo", self.device)

    def get_sd(self) -> dict[str, Tensor]:
        return self._codec.state_dict()

    def decode(self, samples: Tensor) -> Tensor:
        return self._codec.decoding()(WAN_FORMAT.process_in(samples)) / 255

    def encode(self, pixels: Tensor) -> Tensor:
        return WAN_FORMAT.process_out(encode_frames(self._codec, as_bytes(pixels[..., :3])))

    def draft(self, latents: Tensor) -> Tensor:
        """A stream's first latent frame gives a single video frame, so it is put in twice."""
        return self._codec.decoding()(torch.cat([latents[:, :, :1], latents], 2))[0, 1:]
