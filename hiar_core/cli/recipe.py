"""A command's options, settled against the checkpoint: all that its videos have in common."""

import logging
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import Checkpoint, read_checkpoint
from ..config import SamplerConfig
from ..devices import default_dtype
from ..fp8 import why_no_fp8
from ..geometry import FPS, frames_in, parse_size
from ..video import count_frames, own_size, read_frames, read_image
from .generate import DEFAULT_SECONDS, Options
from .jobs import Job

log = logging.getLogger(__name__)

DEFAULT_DENOISE = 0.5
PIECES, PIECE_BYTES = 256, 2**16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    options: Options
    checkpoint: Checkpoint
    config: SamplerConfig
    size: tuple[int, int]
    frames: int | None
    """New video frames; None for an endless run."""
    dtype: torch.dtype
    vae: str
    """For encoding what is given, and for decoding unless the fast mode brings its own."""
    decoder: str
    text_encoder: str
    attention: str
    fp8: bool
    fingerprint: str
    """Of the weights and the inputs, whose names say little: every training run's is the same."""

    def record(self, job: Job) -> dict[str, Any]:
        """What the MP4 says of how it was made. Files go by name: a path could name the user."""
        direction, models = self.options.direction, self.options.models
        return {
            "prompt": job.prompt,
            "negative": direction.negative,
            "timeline": [list(event) for event in job.events],
            "replace": direction.replace,
            "refresh": direction.refresh,
            "seed": job.seed,
            "size": list(self.size),
            "frames": self.frames,
            "model": Path(models.model).name,
            "preset": self.checkpoint.card.name,
            "loras": [[Path(path).name, strength] for path, strength in models.loras],
            "vae": Path(self.decoder).name,
            "text_encoder": Path(self.text_encoder).name,
            "sampler": asdict(self.config),
            "overlap": direction.overlap,
            "dtype": str(self.dtype).removeprefix("torch."),
            "attention": self.attention,
            "fp8": self.fp8,
            "crf": self.options.crf,
            "fingerprint": self.fingerprint,
        } | {name: path.name for name, path in direction.inputs.items()}


def _fingerprint(files: list[Path]) -> str:
    """Of a small file's every byte, and of pieces from all over a large one."""
    digest = blake2b(digest_size=8)
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
                file.seek(start)
                digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()


def settle(options: Options, devices: list[torch.device]) -> Recipe:
    models, direction, speed = options.models, options.direction, options.speed
    for name, path in direction.inputs.items():  # so that a bad one need not wait for a download
        if name == "image":
            read_image(path, (2, 2))
        else:
            next(read_frames(path, (2, 2)))
    checkpoint = read_checkpoint(models.model, models.preset, models.loras)
    changes = {name: value for name, value in asdict(options.sampling).items() if value is not None}
    config = replace(checkpoint.sampler_settings(), **changes)
    log.info("%s", checkpoint.describe())
    if direction.negative and config.guidance == 1:
        raise ValueError("--negative needs --guidance: distilled models sample without it")
    card = checkpoint.card
    size = card.size
    if options.size:
        size = parse_size(options.size)
    elif video := direction.continue_from or direction.source:
        size = own_size(video, card.size)
    for warning in (config.warning_against(card.settings or config), card.size_warning(size)):
        if warning:
            log.warning("%s", warning)

    frames = None if options.endless else frames_in(options.seconds or DEFAULT_SECONDS)
    if direction.source:
        config = config.with_denoise(
            DEFAULT_DENOISE if direction.denoise is None else direction.denoise
        )
        available = count_frames(direction.source)
        if options.seconds and frames and frames > available:
            raise ValueError(
                f"{direction.source} lasts only {available / FPS:g} s: ask for no more"
            )
        frames = frames if options.seconds else available

    dtypes = {default_dtype(device) for device in devices}
    dtype = getattr(torch, speed.dtype) if speed.dtype else _common(dtypes)
    no_fp8 = next(filter(None, (why_no_fp8(device, dtype) for device in devices)), None)
    if no_fp8 and speed.fp8:
        raise ValueError(no_fp8)
    if no_fp8 and speed.fast:
        log.info("The fast mode goes without FP8. %s.", no_fp8)
    vae = models.vae or card.vae
    lossy_decoder = speed.fast and card.vae == "wan" and not direction.overlap
    if lossy_decoder:
        log.info("The fast mode decodes with %s, which --fast-vae changes.", models.fast_vae)
    return Recipe(
        options=options,
        checkpoint=checkpoint,
        config=config,
        size=size,
        frames=frames,
        dtype=dtype,
        vae=vae,
        decoder=models.fast_vae if lossy_decoder else vae,
        text_encoder=models.text_encoder or card.text_encoder,
        attention="8bit" if speed.fast and speed.attention == "auto" else speed.attention,
        fp8=speed.fp8 or (speed.fast and not no_fp8),
        fingerprint=_fingerprint([*checkpoint.files, *direction.inputs.values()]),
    )


def _common(dtypes: set[torch.dtype]) -> torch.dtype:
    """A pipeline has one dtype, and a card that lacks bfloat16 decides it."""
    return next(d for d in (torch.float16, torch.bfloat16, torch.float32) if d in dtypes)
