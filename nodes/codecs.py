"""Our streaming VAE, fed from the host's VAE or from the tiny decoder's file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy_api.latest import io
from torch import Tensor

from ..hiar_core.checkpoints.hub import SOURCES
from ..hiar_core.checkpoints.reading import read_tensors
from ..hiar_core.codec import Codec, DecoderMemory
from ..hiar_core.parts import codec_from_tensors, memory_to_load

AUTO, FULL, TINY = "auto", "the connected VAE", "TAEHV (lossy)"
_TAEHV = SOURCES["taehv"]
TINY_ADVICE = (
    f"put https://huggingface.co/{_TAEHV.repo}/resolve/main/{_TAEHV.file} in models/vae_approx"
)


def decoder_input() -> io.Input:
    return io.Combo.Input(
        "decoder",
        options=[AUTO, FULL, TINY],
        optional=True,
        advanced=True,
        tooltip="auto is the connected VAE, or TAEHV in the loader's fast mode. TAEHV is "
        "models/vae_approx/taew2_1.safetensors.",
    )


def tiny_decoder_path() -> Path | None:
    for name in folder_paths.get_filename_list("vae_approx"):
        if Path(name).stem == Path(_TAEHV.file).stem:
            return Path(folder_paths.get_full_path_or_raise("vae_approx", name))
    return None


@dataclass(frozen=True)
class CodecWeights:
    """A codec that is on no device yet. What is loaded from it lasts for one execution."""

    tensors: dict[str, Tensor]
    name: str
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, vae: Any, decoder: str = FULL, fast: bool = False) -> "CodecWeights":
        if decoder == TINY or (decoder == AUTO and fast):
            if path := tiny_decoder_path():
                return cls(dict(read_tensors(path)[0]), path.name, vae.device, vae.vae_dtype)
            if decoder == TINY:
                raise ValueError(f"TAEHV is not installed: {TINY_ADVICE}")
        reload = getattr(getattr(vae, "patcher", None), "cached_patcher_init", None)
        name = Path(str(reload[1][0])).name if reload else "the VAE"
        return cls(vae.get_sd(), name, vae.device, vae.vae_dtype)

    def memory(self, batch: int, size: tuple[int, int]) -> DecoderMemory:
        return memory_to_load(self.on("meta"), batch, size)

    def on(self, device: torch.device | str) -> Any:
        try:
            return codec_from_tensors(self.tensors, device, self.dtype, name=self.name)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def load(self, batch: int, size: tuple[int, int]) -> Any:
        """On the VAE's own device, once the host has made room there."""
        needed = sum(self.memory(batch, size)) + model_management.extra_reserved_memory()
        if self.device.type != "cpu":
            model_management.free_memory(needed, self.device)
        return self.on(self.device)


def load_encoder(vae: Any, size: tuple[int, int]) -> Codec:
    weights = CodecWeights.of(vae)
    codec = weights.load(1, size)  # encoding takes less memory than decoding
    if not isinstance(codec, Codec):
        raise ValueError(f"{weights.name} only decodes: connect wan_2.1_vae.safetensors")
    return codec
