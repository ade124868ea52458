"""Still images as a viewer shows them, and fitting frames to a size."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.geometry import Size

BACKDROP = 255  # transparent parts show white, as on a page


def fit(frames: Tensor, size: Size, pixel_aspect: float = 1.0) -> Tensor:
    """Scale frames [n, H, W, 3] to cover `size` and crop their centre, without distortion.

    They are uint8, or floats in 0..1. `pixel_aspect` is a source pixel's width over its height.
    """
    width, height = size
    if min(size) < 1:
        raise ValueError(f"a frame's width and height must be at least 1; got {width}x{height}")
    rows, columns = frames.shape[1:3]
    scale = max(width / (columns * pixel_aspect), height / rows)
    kept_rows = max(1, round(height / scale))
    kept_columns = max(1, round(width / (scale * pixel_aspect)))
    top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
    frames = frames[:, top : top + kept_rows, left : left + kept_columns]
    if (kept_columns, kept_rows) != (width, height):
        planes = frames.cpu().permute(0, 3, 1, 2)
        planes = planes.float() if planes.is_floating_point() else planes
        planes = functional.interpolate(planes, (height, width), mode="bicubic", antialias=True)
        planes = planes.clamp_(0, 1) if planes.is_floating_point() else planes
        frames = planes.permute(0, 2, 3, 1).to(frames.device, frames.dtype)
    return frames.contiguous()


def over_white(pixels: Tensor) -> Tensor:
    """uint8 RGBA [H, W, 4] as RGB on a white backdrop."""
    from PIL import Image

    image = Image.fromarray(pixels.numpy())
    backdrop = Image.new("RGBA", image.size, (BACKDROP,) * 3)
    return torch.from_numpy(np.array(Image.alpha_composite(backdrop, image).convert("RGB")))


def as_frames(images: Tensor, transparency: Tensor | None = None) -> Tensor:
    """uint8 RGB frames of float images [n, H, W, 3 or 4] in 0..1, as if read from files.

    `transparency` is [n or 1, H, W], and is 1 where nothing of an image shows.
    """
    if images.shape[3] == 3 and transparency is not None and transparency.any():
        if transparency.shape[-2:] != images.shape[1:3]:
            raise ValueError("transparency must have the image's size: take both from one file")
        alpha = 1 - transparency.to(images).expand(images.shape[:3])
        images = torch.cat([images, alpha[..., None]], 3)
    frames = (images.cpu() * 255).round().clamp(0, 255).to(torch.uint8)
    return torch.stack(list(map(over_white, frames))) if frames.shape[3] == 4 else frames


def read_image(path: str | Path, size: Size | None = None) -> Tensor:
    """uint8 RGB [H, W, 3]: upright, over white where it is transparent, and fitted to `size`."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            pixels = over_white(torch.from_numpy(np.array(image.convert("RGBA"))))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"can't read {path} as an image ({error}); give a PNG, JPEG or WebP file"
        ) from error
    return pixels if size is None else fit(pixels[None], size)[0]


def is_picture_of(frame: Tensor, path: Path) -> bool:
    """Whether a uint8 frame [H, W, 3] is the image at `path`, to within two decoders' rounding."""
    try:
        stored = read_image(path)
    except ValueError:
        return False
    return stored.shape == frame.shape and float((stored.float() - frame).abs().mean()) < 2
