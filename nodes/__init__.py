"""The ComfyUI nodes: the only code that imports the host."""

from comfy_api.latest import ComfyExtension, io

from . import steering
from .decode import HiARDecode
from .drift import HiARDrift
from .encoders import HiARContinueVideo, HiAREncodeImage, HiAREncodeVideo
from .endless import HiAREndless
from .loaders import HiARDemoLoader, HiARModelLoader
from .policy import HiARPolicy
from .prompts import HiARPromptEvent, HiARTextTimeline
from .samplers import HiARPipelineSampler, HiARSampler


class HiARExtension(ComfyExtension):
    async def on_load(self) -> None:
        steering.add_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            HiARModelLoader,
            HiARDemoLoader,
            HiARPolicy,
            HiARPromptEvent,
            HiARTextTimeline,
            HiAREncodeImage,
            HiAREncodeVideo,
            HiARContinueVideo,
            HiARSampler,
            HiARPipelineSampler,
            HiAREndless,
            HiARDecode,
            HiARDrift,
        ]
