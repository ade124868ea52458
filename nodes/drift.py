"""The drift node."""

from importlib.util import find_spec
from typing import get_args

import torch
from comfy_api.latest import Input, io, ui

from ..hiar_core.metrics import Learned, load_statistic, measure, plot
from ..hiar_core.metrics.statistics import FPS
from . import host
from .fields import ADVANCED, clip_of

MORE_VIDEOS = ("video_2", "video_3", "video_4")
LEARNED = {"none": (), "dinov2": ("dinov2",), "all four": get_args(Learned)}


class HiARDrift(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARDrift",
            display_name="HiAR Drift Report",
            category="HiAR",
            description="Measures and plots how far up to four videos drift, and how they move.",
            inputs=[
                io.Video.Input("video", tooltip="Any length; read a frame at a time, at 16 fps."),
                io.String.Input(
                    "labels", default="", tooltip="Names for the plot, with commas between."
                ),
                *(
                    io.Video.Input(name, optional=True, tooltip="Another, on the same plot.")
                    for name in MORE_VIDEOS
                ),
                io.Combo.Input(
                    "learned",
                    options=list(LEARNED),
                    tooltip="Statistics beside saturation and sharpness. They download models, "
                    "and all four need lpips and pyiqa, which is for non-commercial use.",
                    **ADVANCED,
                ),
            ],
            outputs=[
                io.Image.Output(display_name="plot"),
                io.String.Output(display_name="report", tooltip="A line for each video."),
                io.Float.Output(display_name="drift", tooltip="The first video's; 0 is steady."),
                io.Float.Output(
                    display_name="motion", tooltip="The first video's, in shorter sides a second."
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, labels: str) -> bool | str:
        """Find missing packages before sampling. The host calls this only if it names an input."""
        if find_spec("matplotlib") and find_spec("skimage"):
            return True
        return "this node needs, in ComfyUI's Python: pip install matplotlib scikit-image"

    @classmethod
    def execute(
        cls, video: Input.Video, labels: str, learned: str = "none", **more: Input.Video
    ) -> io.NodeOutput:
        device = host.main_device()
        extra = [load_statistic(name, device) for name in LEARNED[learned]]
        names, reports = iter(labels.replace("，", ",").split(",")), {}
        for slot, each in sorted({"video": video, **more}.items()):
            name = next(names, "").strip() or slot
            name = f"{name} ({slot})" if name in reports else name
            reports[name] = measure(clip_of(each)[0].frames(None, FPS), extra)
        image = torch.from_numpy(plot(reports))[None] / 255
        text = "\n".join(f"{name}: {report}" for name, report in reports.items())
        first = next(iter(reports.values()))
        shown = ui.PreviewImage(image, cls=cls).as_dict() | {"text": [text]}
        return io.NodeOutput(image, text, first.drift, first.motion, ui=shown)
