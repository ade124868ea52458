"""The VAE and the text encoder, by name or from a file that is recognised by its tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoints.hub import locate
from .checkpoints.reading import read_tensors
from .codec import TextEncoder
from .devices import Device, find_device


def load_codec(
    name_or_path: str | Path, device: Device | None = None, dtype: torch.dtype | None = None
) -> Any:
    """The VAE named "wan", "taehv" or "demo", or the one in a file or a diffusers folder.

    It is a `codec.Codec`, except that TAEHV only decodes. On the "meta" device it has no weights
    and still answers `decoding_memory`.
    """
    if name_or_path == "demo":
        path = Path(__file__).parent / "demo" / "codec.safetensors"
    else:
        path = _part(locate(name_or_path), "vae")
    tensors, _ = read_tensors(path)
    try:
        return codec_from_tensors(tensors, device, dtype, name=path.name)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def codec_from_tensors(
    tensors: Mapping[str, Tensor],
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    name: str = "",
) -> Any:
    """As `load_codec`. Only the file's `name` tells apart the tiny decoders that share keys."""
    device = torch.device("meta") if str(device) == "meta" else find_device(device)
    if "decoder.22.bias" in tensors:
        from .wan.tiny_vae import TinyDecoder

        return TinyDecoder.from_tensors(tensors, device, dtype, name=name)
    if "decoder.head.0.gamma" in tensors or "decoder.norm_out.gamma" in tensors:
        from .wan.vae import WanVAE

        return WanVAE.from_tensors(tensors, device, dtype)
    from .demo.codec import DemoCodec

    with torch.device("meta"):
        if tensors.keys() == DemoCodec().state_dict().keys():
            return DemoCodec.from_tensors(tensors, device, dtype)
    raise ValueError(
        "this is not a Wan 2.1 VAE; use wan_2.1_vae.safetensors, Wan2.1_VAE.pth or, for the lossy "
        "tiny decoder, taew2_1"
    )


def load_text_encoder(name_or_path: str | Path, device: Device | None = None) -> TextEncoder:
    """The encoder named "umt5" or "demo", or the umT5 in a file or a folder."""
    if name_or_path == "demo":
        from .demo.vocabulary import Vocabulary

        return Vocabulary()
    from .wan.text import UMT5

    return UMT5(_part(locate(name_or_path), "text_encoder"), find_device(device))


def _part(path: Path, folder: str) -> Path:
    """A diffusers pipeline keeps each part in a folder of its own."""
    return path / folder if (path / folder).is_dir() else path
