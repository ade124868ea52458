"""Nodes that turn an image or a video into a LATENT for a sampler to start from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import Input, io
from torch import Tensor

from ..hiar_core.geometry import video_frames
from ..hiar_core.render import encode_ending, encode_frames
from ..hiar_core.video import fit
from .codecs import load_encoder
from .latents import Cut, to_latent
from .loading import origin_of
from .policy import Policy, PolicyType, policy_for
from .videos import WAN_SIZE, as_bytes, frames_of, size_for, size_inputs

OWN_SHAPE = "the video's own, scaled down to the model's number of pixels"


@dataclass
class _Counted:
    frames: Iterable[Tensor]
    count: int = 0

    def __iter__(self) -> Iterator[Tensor]:
        for frame in self.frames:
            self.count += 1
            yield frame


class HiAREncodeImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiAREncodeImage",
            display_name="HiAR Image to Video",
            category="HiAR",
            description="Makes an image the video's first frame. Connect it to a sampler's prefix.",
            inputs=[
                io.Vae.Input("vae", tooltip="The Wan 2.1 VAE."),
                io.Image.Input(
                    "image", tooltip="Scaled and cropped to fit. A batch makes a video of each."
                ),
                *size_inputs(),
                io.Mask.Input(
                    "transparency",
                    optional=True,
                    tooltip="Load Image's mask. Transparent parts then show white, not the "
                    "colours hidden under them.",
                ),
            ],
            outputs=[io.Latent.Output(display_name="prefix")],
        )

    @classmethod
    def execute(
        cls, vae: Any, image: Tensor, width: int, height: int, transparency: Tensor | None = None
    ) -> io.NodeOutput:
        codec = load_encoder(vae, (width, height))
        if image.shape[3] == 4:
            image, transparency = image[..., :3], 1 - image[..., 3]
        if transparency is not None and transparency.any():  # an opaque file gives a 64x64 blank
            if transparency.shape[-2:] != image.shape[1:3]:
                raise ValueError("transparency must have the image's size: take both from one node")
            image = image + (1 - image) * transparency[..., None].to(image)
        frames = as_bytes(fit(image, (width, height)))
        latents = torch.cat([encode_frames(codec, [frame]) for frame in frames])
        return io.NodeOutput(to_latent(latents, Cut(1)))


class HiAREncodeVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiAREncodeVideo",
            display_name="HiAR Video to Video",
            category="HiAR",
            description="Encodes a whole video, a few frames at a time, for a sampler's source.",
            inputs=[
                io.Vae.Input("vae", tooltip="The Wan 2.1 VAE."),
                io.Video.Input("video", tooltip="Any size and frame rate; read at 16 fps."),
                *size_inputs(OWN_SHAPE),
            ],
            outputs=[io.Latent.Output(display_name="source")],
        )

    @classmethod
    def execute(cls, vae: Any, video: Input.Video, width: int, height: int) -> io.NodeOutput:
        size = size_for(video, width, height, WAN_SIZE)
        frames = _Counted(frames_of(video, size))
        latents = encode_frames(load_encoder(vae, size), frames)
        return io.NodeOutput(to_latent(latents, Cut(frames.count)))


class HiARContinueVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARContinueVideo",
            display_name="HiAR Continue Video",
            category="HiAR",
            description="Encodes the end of a video of any length, for a sampler's prefix.",
            search_aliases=["extend video"],
            inputs=[
                io.Model.Input("model", tooltip="Its window decides how much is encoded."),
                io.Vae.Input("vae", tooltip="The Wan 2.1 VAE."),
                io.Video.Input("video", tooltip="Any size and frame rate; read at 16 fps."),
                *size_inputs(OWN_SHAPE),
                io.Boolean.Input(
                    "keep_original",
                    default=True,
                    tooltip="Put the original's frames, without sound, in front of the new ones. "
                    "Off gives only the new frames.",
                ),
                PolicyType.Input("policy", optional=True, tooltip="The sampler's, if it has one."),
            ],
            outputs=[io.Latent.Output(display_name="prefix")],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        vae: Any,
        video: Input.Video,
        width: int,
        height: int,
        keep_original: bool,
        policy: Policy | None = None,
    ) -> io.NodeOutput:
        config = policy_for(model, policy).config
        size = size_for(video, width, height, origin_of(model).card.size)
        frames = _Counted(frames_of(video, size))
        latents = encode_ending(load_encoder(vae, size), frames, config)
        seen = video_frames(latents.shape[2])
        cut = Cut(seen, skip=seen, continues=frames.count, lead=video if keep_original else None)
        return io.NodeOutput(to_latent(latents, cut))
