"""Stock LATENTs, and what ours say about the video that they stand for."""

from dataclasses import dataclass, field
from typing import Any

from comfy.latent_formats import Wan21
from comfy_api.latest import Input
from torch import Tensor

from ..hiar_core.geometry import CHANNELS, SPACE_STRIDE, latent_frames, video_frames

Latent = dict[str, Any]
WAN_FORMAT = Wan21()
_KEY = "hiar"


@dataclass(frozen=True)
class Cut:
    """Which decoded frames make the video. Counts are of video frames."""

    end: int | None
    """Latents come four frames at a time, so a few may lie past the end. None is endless."""
    skip: int = 0
    """Leading frames that only repeat the end of a continued file."""
    continues: int = 0
    """All the frames of that file, which keep its continuation's noise apart from its own."""
    lead: Input.Video | None = None
    """That file, if it goes in front."""
    fast: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """For the MP4's record."""

    @property
    def frames(self) -> int | None:
        return None if self.end is None else self.end - self.skip


def to_latent(latents: Tensor, cut: Cut) -> Latent:
    """From normalised latents [B, 16, T, h, w] to the VAE's own space."""
    return {"samples": WAN_FORMAT.process_out(latents), _KEY: cut}


def from_latent(latent: Latent, name: str) -> tuple[Tensor, Cut]:
    samples = latent["samples"]
    if samples.ndim != 5 or samples.shape[1] != CHANNELS:
        raise ValueError(
            f"{name} is a LATENT of shape {list(samples.shape)}, not Wan 2.1's "
            f"[batch, {CHANNELS}, frames, height, width]. Encode it with wan_2.1_vae.safetensors."
        )
    cut, length = latent.get(_KEY), samples.shape[2]
    if cut is None or latent_frames(cut.end) != length:  # stock nodes keep keys as they cut
        cut = Cut(video_frames(length))
    return WAN_FORMAT.process_in(samples.float().cpu()), cut


def pixel_size(latents: Tensor) -> tuple[int, int]:
    return latents.shape[4] * SPACE_STRIDE, latents.shape[3] * SPACE_STRIDE
