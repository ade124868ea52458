"""The streaming decode node."""

from typing import Any

from comfy.utils import ProgressBar
from comfy_api.latest import InputImpl, io

from ..hiar_core.outputs import DEFAULT_CRF
from ..hiar_core.render import cut_frames
from .codecs import AUTO, CodecWeights, decoder_input
from .latents import Latent, from_latent, pixel_size
from .videos import TempPath, crf_input, write, writing

LATENTS_A_CALL = 3


class HiARDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARDecode",
            display_name="HiAR Decode to Video",
            category="HiAR",
            description="Decodes a LATENT of any length to a 16 fps VIDEO, in flat memory.",
            inputs=[
                io.Latent.Input("samples", tooltip="Wan 2.1 latents, from any sampler."),
                io.Vae.Input("vae", tooltip="The Wan 2.1 VAE."),
                decoder_input(),
                crf_input(),
                io.Boolean.Input(
                    "compile",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Compile the decoder, which pays on long videos.",
                ),
            ],
            outputs=[io.Video.Output(is_output_list=True, tooltip="One for each batch item.")],
        )

    @classmethod
    def execute(
        cls,
        samples: Latent,
        vae: Any,
        decoder: str = AUTO,
        crf: int = DEFAULT_CRF,
        compile: bool = False,
    ) -> io.NodeOutput:
        latents, cut = from_latent(samples, "samples")
        if not (cut.frames or cut.lead):
            raise ValueError("samples holds no new frames: connect it to a sampler's prefix")
        size, paths = pixel_size(latents), [TempPath() for _ in latents]
        codec = CodecWeights.of(vae, decoder, cut.fast).load(len(latents), size)
        decode, bar = codec.decoding(compile=compile), ProgressBar(cut.frames)
        pieces = (decode(block) for block in latents.split(LATENTS_A_CALL, 2))
        with writing(paths, size, cut, crf=crf) as writers:
            for piece in cut_frames(pieces, cut.skip, cut.frames):
                write(writers, piece)
                bar.update(piece.shape[1])
        return io.NodeOutput([InputImpl.VideoFromFile(path) for path in paths])
