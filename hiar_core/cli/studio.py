"""`hiar generate` at work: plan, encode, sample, decode and write."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from tqdm.contrib.logging import logging_redirect_tqdm

from .. import render
from ..checkpoints import load_model
from ..codec import Codec
from ..compilation import compiling_pays
from ..denoiser import PROMPTS_KEPT
from ..flow import seeded_noise
from ..fp8 import quantise
from ..geometry import FPS, latent_frames, latent_size, video_frames
from ..memory import parameter_count
from ..parts import load_codec, load_text_encoder, memory_to_load
from ..sampler import stream
from ..timeline import Timeline
from ..video import VideoWriter, count_frames, read_frames, read_image, read_settings
from ..wan.attention import choose_kernel
from ..wan.transformer import WanTransformer, empty_model
from ..workload import Workload
from .bar import Bar
from .crew import Crew, assemble
from .generate import Options
from .jobs import Job
from .prompting import encode_prompts, follow_keyboard
from .recipe import Recipe, settle

log = logging.getLogger(__name__)

HEADER_BYTES = 1024  # less than an MP4's boxes and our settings take


def make_videos(options: Options, jobs: list[Job]) -> None:
    with assemble(options.speed.devices, options.speed.backend) as crew:
        if not crew.leads:
            logging.getLogger(__name__.partition(".")[0]).setLevel(logging.WARNING)
        if crew.ranks and (options.direction.interactive or options.direction.overlap):
            raise ValueError("--interactive and --overlap need one process: use --devices instead")
        recipe = settle(options, crew.devices)
        mine = crew.split(jobs, len(recipe.config.stages))
        try:
            Studio(recipe, crew, len(mine)).make(list(mine))
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                "The GPU ran out of memory, perhaps to another program. Close that, or try "
                "--offload or a smaller --size."
            ) from error


class Studio:
    """Plans before any weights load, so that a run that cannot fit is refused at once."""

    def __init__(self, recipe: Recipe, crew: Crew, videos: int) -> None:
        self.recipe, self.crew, self.options = recipe, crew, recipe.options
        speed, direction, config = self.options.speed, self.options.direction, recipe.config
        architecture, size = recipe.checkpoint.architecture, latent_size(*recipe.size)
        for device in crew.devices:
            choose_kernel(recipe.attention, device, recipe.dtype, architecture.head_dim)
        decoder = load_codec(recipe.decoder, "meta", recipe.dtype)
        if direction.overlap:
            render.check_overlap(config, direction.overlap, decoder)
        given = config.window_frames if direction.continue_from else 0
        work = Workload(
            architecture=architecture,
            dtype=recipe.dtype,
            config=config,
            shape=(None if recipe.frames is None else given + latent_frames(recipe.frames), *size),
            fuse=speed.fuse,
            prompts=PROMPTS_KEPT if direction.timeline or direction.interactive else 1,
            decoder=memory_to_load(decoder, 1, recipe.size),
        )
        weights = parameter_count(architecture) * recipe.dtype.itemsize
        # Typed prompts reach the blocks that have yet to start, so blocks must go one by one.
        order = "block_first" if direction.interactive else speed.order
        self.placement = crew.place(work, weights, order, speed.offload)
        log.info("%s", self.placement)
        self.decode_device = crew.decode_device(self.placement)
        if self.decode_device and len(crew.devices) > 1:
            log.info("%s decodes", self.decode_device)
        pays = speed.compile is None and compiling_pays(work, crew.devices[0], videos)
        self.compile = bool(speed.compile or pays)

    def _unfinished(self, jobs: list[Job]) -> list[Job]:
        if self.options.prompts and not self.options.overwrite and self.decode_device:
            todo = [job for job in jobs if not self._finished(job)]
            if len(todo) < len(jobs):
                log.info("Skipping %d finished of %d videos.", len(jobs) - len(todo), len(jobs))
            jobs = todo
        return self.crew.as_decoder_sees(self.placement, jobs)

    def _finished(self, job: Job) -> bool:
        """An earlier start on this very video may be replaced; anything else may not."""
        if not job.path.exists():
            return False
        if job.path.stat().st_size < HEADER_BYTES:  # killed before its first frame
            return False
        found = read_settings(job.path) or {}
        wanted = json.loads(json.dumps(self.recipe.record(job)))
        if changed := [key for key in wanted | found if found.get(key) != wanted.get(key)]:
            what = f"settings ({', '.join(changed[:4])})"
            what = "weights or input files" if changed == ["fingerprint"] else what
            raise FileExistsError(
                f"{job.path} was made with other {what}: choose another folder, or --overwrite"
            )
        return count_frames(job.path) == self._continued + (self.recipe.frames or 0)

    def make(self, jobs: list[Job]) -> None:
        if not (jobs := self._unfinished(jobs)):
            return
        recipe, speed = self.recipe, self.options.speed
        encoder = load_text_encoder(recipe.text_encoder, self.crew.devices[0])
        prefix, source = self._given()
        skip = video_frames(prefix.shape[2]) if prefix is not None and self._continued else 0
        for job, timeline, negative in encode_prompts(encoder, recipe, jobs, skip / FPS):
            arguments: dict[str, Any] = {
                "config": recipe.config,
                "noise": seeded_noise(job.seed, self._continued),
                "prefix": prefix,
                "source": source,
                "negative": negative,
                "compile": self.compile,
                "fuse": speed.fuse,
                "attention": recipe.attention,
                "placement": self.placement,
                "ranks": self.crew.ranks if len(self.crew.ranks or ()) > 1 else None,
            }
            if self.decode_device:
                self._write(job, timeline, skip, arguments)
            else:  # this rank only passes blocks on
                length = recipe.frames and latent_frames(skip + recipe.frames)
                shape = (length, *latent_size(*recipe.size))
                list(stream(self._models, timeline, shape=shape, **arguments))

    def _write(self, job: Job, timeline: Timeline, skip: int, arguments: dict[str, Any]) -> None:
        recipe, direction = self.recipe, self.options.direction
        models, decoder = self._models, self._decoder
        with (
            self._writer(job) as writer,
            closing(Bar(job.path.name)) as bar,
            logging_redirect_tqdm(),
        ):
            pieces = render.stream_frames(
                models,
                timeline,
                decoder,
                size=recipe.size,
                frames=recipe.frames,
                skip=skip,
                overlap=direction.overlap,
                on_step=bar.step,
                **arguments,
            )
            if direction.continue_from:
                for frame in read_frames(direction.continue_from, recipe.size):
                    writer.write(frame[None])
            if direction.interactive:
                follow_keyboard(recipe, job, timeline)
            with closing(pieces):
                for piece in pieces:
                    writer.write(piece[0])
                    bar.wrote(writer.frames)

    @contextmanager
    def _writer(self, job: Job) -> Iterator[VideoWriter]:
        options = self.options
        writer = VideoWriter(
            job.path,
            *self.recipe.size,
            settings=self.recipe.record(job),
            crf=options.crf,
            overwrite=options.overwrite or bool(options.prompts),
        )
        try:
            with writer:
                yield writer
        finally:
            if writer.frames:
                print(f"{job.path}: {writer.frames} frames, {writer.frames / FPS:g} s", flush=True)

    @cached_property
    def _continued(self) -> int:
        """The frames of the video that is carried on."""
        original = self.options.direction.continue_from
        return count_frames(original) if original else 0

    @cached_property
    def _models(self) -> list[WanTransformer]:
        """One for each of this process's devices. Those that take no steps get no weights."""
        recipe, busy = self.recipe, self.crew.denoising_devices(self.placement)
        loaded = {d: load_model(recipe.checkpoint, d, recipe.dtype) for d in dict.fromkeys(busy)}
        if recipe.fp8:
            for model in loaded.values():
                quantise(model)
        for device in set(self.crew.devices) - set(loaded):
            idle = loaded[device] = empty_model(recipe.checkpoint.architecture)
            idle.compute_device, idle.compute_dtype = device, recipe.dtype
        return [loaded[device] for device in self.crew.devices]

    @cached_property
    def _decoder(self) -> Any:
        return load_codec(self.recipe.decoder, self.decode_device, self.recipe.dtype)

    def _given(self) -> tuple[Tensor | None, Tensor | None]:
        """The latents of the prefix and of the source video."""
        recipe, direction = self.recipe, self.options.direction
        prefix = source = None
        if not (direction.image or direction.continue_from or direction.source):
            return prefix, source
        codec = load_codec(recipe.vae, self.crew.devices[0], recipe.dtype)
        if not isinstance(codec, Codec):
            raise ValueError(f"{recipe.vae} cannot encode an image or a video: use the full VAE")
        if direction.image:
            prefix = render.encode_frames(codec, [read_image(direction.image, recipe.size)])
        if direction.continue_from:
            first = self._continued - video_frames(recipe.config.window_frames)
            frames = read_frames(direction.continue_from, recipe.size, first=first)
            prefix = render.encode_ending(codec, frames, recipe.config)
        if direction.source:
            wanted = islice(read_frames(direction.source, recipe.size), recipe.frames)
            source = render.encode_frames(codec, wanted)
        return prefix, source
