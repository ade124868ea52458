"""Inputs that several nodes have, and their values."""

from pathlib import Path

from comfy_api.latest import Input, InputImpl, io

from ..hiar_core.base.geometry import MAX_SIDE, WAN21
from ..hiar_core.base.outputs import DEFAULT_CRF, MAX_CRF
from ..hiar_core.checkpoints.presets import UNKNOWN
from ..hiar_core.video import VideoClip
from . import host
from .parts import TINY_ADVICE, tiny_decoder

AUTO, FULL, TINY = "auto", "the connected VAE", "TAEHV (lossy)"
ADVANCED = {"optional": True, "advanced": True}
PolicyType = io.Custom("HIAR_POLICY")


def size_inputs(zero: str = "") -> list[io.Input]:
    """A width and a height. If `zero` says what 0 stands for, then 0 is their default."""
    default, meaning = (None, f" 0 is {zero}.") if zero else (UNKNOWN.size, "")
    return [
        io.Int.Input(
            name,
            default=side,
            min=WAN21.size_multiple if default else 0,
            max=MAX_SIDE,
            step=WAN21.size_multiple,
            tooltip=f"In pixels, a multiple of {WAN21.size_multiple}.{meaning}",
        )
        for name, side in zip(("width", "height"), default or (0, 0), strict=True)
    ]


def crf_input() -> io.Input:
    return io.Int.Input(
        "crf",
        default=DEFAULT_CRF,
        min=1,
        max=MAX_CRF,
        tooltip=f"H.264 quality, from 1 (best) to {MAX_CRF} (smallest).",
        **ADVANCED,
    )


def decoder_input() -> io.Input:
    return io.Combo.Input(
        "decoder",
        options=[AUTO, FULL, TINY],
        tooltip="auto is the connected VAE, or TAEHV in the loader's fast mode. TAEHV is "
        "models/vae_approx/taew2_1.safetensors.",
        **ADVANCED,
    )


def chosen_tiny_decoder(decoder: str) -> Path | None:
    """The file of TAEHV, if the `decoder` input insists on it."""
    if decoder == TINY and not tiny_decoder():
        raise ValueError(f"TAEHV is not installed: {TINY_ADVICE}")
    return tiny_decoder() if decoder == TINY else None


def clip_of(video: Input.Video) -> tuple[VideoClip, Path | None]:
    """A VIDEO inside any trim that it has, and its file if it is the whole of a user's file."""
    from_file = isinstance(video, InputImpl.VideoFromFile)  # others apply their trim themselves
    start, duration = video.get_active_trim_window() if from_file else (0, 0)
    source = video.get_stream_source()
    whole = type(source) is str and not (start or duration)  # our temporary paths are a subclass
    return VideoClip(source, start, duration, host.check_interrupt), Path(source) if whole else None
