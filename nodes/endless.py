"""The node that samples, decodes and writes together."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args
from comfy_api.latest import InputImpl, io, ui

from ..hiar_core.geometry import FPS
from ..hiar_core.outputs import DEFAULT_CRF
from ..hiar_core.render import stream_frames
from . import steering
from .codecs import AUTO, CodecWeights, decoder_input
from .job import Job, Request
from .live import Live
from .prompts import appended, encode
from .samplers import DEVICES_TOOLTIP, first_inputs, last_inputs
from .videos import crf_input, write, writing


class HiAREndless(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        first = first_inputs(0, 0, "0 runs until you finish or cancel it.")
        return io.Schema(
            node_id="HiAREndless",
            display_name="HiAR Endless Video",
            category="HiAR",
            description="Samples, decodes and saves together, in flat memory, until a length or "
            "until you stop it. A cancel or a failure keeps the video so far.",
            search_aliases=["infinite video", "streaming", "long video"],
            inputs=[
                *first[:2],
                io.Vae.Input("vae", tooltip="The Wan 2.1 VAE."),
                *first[2:],
                io.String.Input(
                    "filename_prefix",
                    default="video/HiAR",
                    tooltip="Where to save, inside the output folder.",
                ),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="Lets you type events in this node while it runs. Set Load "
                    "CLIP's device to cpu, because the GPU is in use.",
                ),
                io.String.Input(
                    "devices",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip=f"{DEVICES_TOOLTIP} Empty is the model's own device.",
                ),
                io.Int.Input(
                    "overlap",
                    default=0,
                    min=0,
                    max=1024,
                    optional=True,
                    advanced=True,
                    tooltip="CausVid's long-video mode: start again after each window, from this "
                    "many latent frames of it. CausVid uses 3; 0 is off.",
                ),
                decoder_input(),
                crf_input(),
                *last_inputs(),
            ],
            outputs=[io.Video.Output(is_output_list=True)],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return steering.last_steered  # a steered run is not what its inputs describe

    @classmethod
    def execute(
        cls,
        vae: Any,
        filename_prefix: str,
        clip: Any = None,
        overlap: int = 0,
        decoder: str = AUTO,
        crf: int = DEFAULT_CRF,
        live_view: bool = True,
        **inputs: Any,
    ) -> io.NodeOutput:
        _check_clip(clip)
        with Live(live_view, drafts=False) as live, steering.steerable() as wheel:
            job = Job(Request(**inputs), live, endless=True)
            cut, size = job.cut, job.size
            weights = CodecWeights.of(vae, decoder, cut.fast and not overlap)
            memory = weights.memory(job.work.batch, size)
            placement = job.plan(memory)
            paths, saved = _output_files(filename_prefix, size, job.work.batch)
            preview = ui.PreviewVideo(saved).as_dict()
            with (
                writing(paths, size, cut, crf=crf, tags=cls._workflow_tags()) as writers,
                job.loaded(placement, memory) as (models, text, options),
            ):
                codec = weights.on(job.devices[placement.decode_slot])
                options |= {"frames": cut.frames, "skip": cut.skip, "overlap": overlap}
                live.note(f"File: {Path('output', saved[0].subfolder, saved[0].filename)}")
                live.show(token=wheel.token, takesPrompts=clip is not None)
                with closing(stream_frames(models, text, codec, size=size, **options)) as pieces:
                    for piece in pieces:
                        write(writers, piece)
                        live.on_frames(piece[0])
                        if wheel.finished:
                            break
                        _take_prompts(wheel, clip, job, live)
            live.note(f"Saved {writers[0].frames / FPS:.1f} s")
        videos = [InputImpl.VideoFromFile(str(path)) for path in paths]
        return io.NodeOutput(videos, ui=preview | live.summary())

    @classmethod
    def _workflow_tags(cls) -> dict[str, str]:
        """As Save Video stores them, so that dropping the file on the canvas restores the graph."""
        tags = {**(cls.hidden.extra_pnginfo or {}), "prompt": cls.hidden.prompt}
        return {} if args.disable_metadata else {k: json.dumps(v) for k, v in tags.items()}


def _check_clip(clip: Any) -> None:
    if hasattr(clip, "patcher") and clip.patcher.load_device.type != "cpu":
        raise ValueError(
            "clip would push the video model off the GPU in the middle of the run: set Load "
            "CLIP's device to cpu, or leave clip unconnected"
        )


def _output_files(
    prefix: str, size: tuple[int, int], count: int
) -> tuple[list[Path], list[ui.SavedResult]]:
    """New names, through the host's guard against leaving the output folder."""
    prefix = os.path.normpath(prefix.strip() or "HiAR")  # the host miscounts after a final slash
    folder, stem, first, subfolder, _ = folder_paths.get_save_image_path(
        prefix, folder_paths.get_output_directory(), *size
    )
    names = [f"{stem}_{number:05}_.mp4" for number in range(first, first + count)]
    saved = [ui.SavedResult(name, subfolder, io.FolderType.output) for name in names]
    return [Path(folder, name) for name in names], saved


def _take_prompts(wheel: steering.Wheel, clip: Any, job: Job, live: Live) -> None:
    while clip is not None and not wheel.prompts.empty():
        prompt, limit = wheel.prompts.get(), job.work.architecture.text_len
        try:
            text = appended(job.timeline.texts[0], encode(clip, prompt), limit)[:, :limit]
        except ValueError as error:  # a slip of the keyboard must not end hours of video
            live.show(reply=str(error))
        else:
            seconds = job.timeline.change(text)
            live.show(reply=f"From {seconds:.1f} s: {prompt}")
