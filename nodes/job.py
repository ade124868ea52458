"""What the three sampling nodes share: their inputs, checked and planned before anything loads."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..hiar_core.codec import DecoderMemory
from ..hiar_core.config import Order
from ..hiar_core.denoiser import PROMPTS_KEPT
from ..hiar_core.devices import free_memory, readable_size, release_pinned_memory
from ..hiar_core.flow import seeded_noise
from ..hiar_core.geometry import FPS, frames_in, latent_frames, latent_size
from ..hiar_core.placement import Placement, place
from ..hiar_core.timeline import Timeline
from ..hiar_core.wan.transformer import WanTransformer
from ..hiar_core.workload import Workload
from .copies import copies_made, named_devices, on_device
from .latents import Cut, Latent, from_latent, pixel_size
from .live import Live
from .loading import origin_of
from .policy import Policy, policy_for
from .prompts import Conditioning, timeline_of
from .view import architecture_of, check_loras, compute_dtype, ignored_patches, view_of

OFFLOAD = {"auto": None, "on": True, "off": False}
EIGHT_BIT = "8bit (lossy)"
STREAMED_WEIGHTS = 0.1
"""The share of the weights that is left room on a device from which the host offloads them."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A sampling node's inputs, under their own names."""

    model: ModelPatcher
    positive: Conditioning
    width: int
    height: int
    seconds: float
    seed: int
    policy: Policy | None = None
    prefix: Latent | None = None
    source: Latent | None = None
    denoise: float = 1
    batch_size: int = 1
    order: Order = "block_first"
    devices: str = ""
    compile: bool = False
    offload: str = "auto"
    attention: str = "auto"
    negative: Conditioning | None = None


class Job:
    """With `endless`, 0 seconds is no end."""

    def __init__(self, request: Request, live: Live, endless: bool = False) -> None:
        self._request, self._live = request, live
        model = request.model
        policy = policy_for(model, request.policy)
        check_loras(model)
        for note in (*policy.notes, *ignored_patches(model)):
            live.note(note)
        self.origin = origin_of(model)
        self.devices = named_devices(request.devices, model)
        self._prefix, before = _given(request.prefix, "prefix")
        self._source, whole = _given(request.source, "source")
        if request.denoise < 1 and not whole:
            raise ValueError("denoise below 1 needs a video to start from: connect a source")
        config = policy.config.with_denoise(request.denoise)
        if whole and config.timesteps[0] == 1000:
            live.note("At this denoise nothing of the source is left but its length: try 0.5.")
        if whole and not whole.frames:
            raise ValueError("source has no frames of its own: connect Continue Video to prefix")
        self.size = self._size()
        if warning := self.origin.card.size_warning(self.size):
            live.note(warning)
        # An image is the first frame of the length asked for; a longer prefix comes before it.
        start = before.end if before and before.end and (before.end > 1 or before.skip) else 0
        end: int | None
        if whole:
            start = start if before else whole.skip
            end = min(whole.end or 0, start + frames_in(request.seconds))
            if end != whole.end:
                live.note(f"Only {request.seconds:g} s of the source are remade: raise seconds.")
        else:
            end = None if endless and not request.seconds else start + frames_in(request.seconds)
        architecture = architecture_of(model)
        self.timeline = timeline_of(
            request.positive, architecture.text_len, request.batch_size, start / FPS, live.note
        )
        self._negative = self._negative_text(config.guidance, architecture.text_len)
        given = [x for x in (*self.timeline.texts, self._prefix, self._source) if x is not None]
        self.work = Workload(
            architecture=architecture,
            dtype=compute_dtype(model),
            config=config,
            shape=(None if end is None else latent_frames(end), *latent_size(*self.size)),
            batch=max(map(len, given)),
            prompts=PROMPTS_KEPT if endless or len(self.timeline.texts) > 1 else 1,
        )
        for seconds in self.timeline.unused(config.block_frames, self.work.blocks):
            live.note(
                f"The event at {seconds:g} s is not used: the video ends, or the "
                "next event comes, before another block starts."
            )
        settings: dict[str, Any] = {"model": self.origin.description, "sampler": asdict(config)}
        settings |= {"seed": request.seed, "size": self.size, "fast": self.origin.fast}
        self.cut = replace(
            before or whole or Cut(0), end=end, fast=self.origin.fast, settings=settings
        )

    def _negative_text(self, guidance: float, limit: int) -> Tensor | None:
        negative = self._request.negative
        if guidance == 1:
            if negative:
                self._live.note("The negative prompt is not used: these settings have no guidance.")
            return None
        if not negative:
            raise ValueError(
                f"these settings use a guidance of {guidance:g}: connect a CLIP Text Encode to "
                "negative, or set guidance to 1 in a HiAR Context Policy node"
            )
        return timeline_of(negative, limit, 1, 0, self._live.note).texts[0]

    def _size(self) -> tuple[int, int]:
        request = self._request
        given = [pixel_size(x) for x in (self._prefix, self._source) if x is not None]
        width, height = given[0] if given else self.origin.card.size
        size = (request.width or width, request.height or height)
        for other in given:
            if other != size:
                raise ValueError(
                    f"the video is to be {size[0]}x{size[1]}, but its prefix or source is "
                    f"{other[0]}x{other[1]}: encode that at the same size, or set the sampler's "
                    "width and height to 0. The model was trained at "
                    f"{'x'.join(map(str, self.origin.card.size))}."
                )
        return size

    def plan(self, decoder: DecoderMemory | None = None) -> Placement:
        """With the weights resident if that fits; or else the host streams them in as needed."""
        request = self._request
        work = replace(self.work, decoder=decoder or DecoderMemory())
        weights, offload = request.model.model_size(), OFFLOAD[request.offload]

        # Further devices' copies of the weights pass through system memory, and return there.
        copies = max(0, len(self.devices) - 1 - copies_made(request.model)) * weights
        host_free = (free_memory(torch.device("cpu")) - copies) // len(self.devices)
        options: dict[str, Any] = {"order": request.order, "offload": offload}

        def placed(resident: float) -> Placement:
            free = [self._room(device, int(resident * weights)) for device in self.devices]
            return place(work, self.devices, free, host_free=max(0, host_free), **options)

        try:
            placement = placed(1)
        except MemoryError:
            placement = placed(STREAMED_WEIGHTS)
            self._live.note("The weights don't fit beside the cache: ComfyUI will stream them in.")
        self._live.note(f"Expected memory, with {readable_size(weights)} of weights:")
        self._live.note(str(placement))
        return placement

    def _room(self, device: torch.device, weights: int) -> int:
        """A stage's bytes on `device`, once the host has unloaded all that it can."""
        free, stages = self._request.model.get_free_memory(device), self.devices.count(device)
        if device.type == "cpu":
            return free // stages
        held = sum(
            other.loaded_size()
            for other in model_management.loaded_models()
            if other is not None and other.load_device == device and not other.is_dynamic()
        )
        return int(free + held - model_management.extra_reserved_memory()) // stages - weights

    @contextmanager
    def loaded(
        self, placement: Placement, decoder: DecoderMemory | None = None
    ) -> Generator[tuple[list[WanTransformer], Timeline, dict[str, Any]], None, None]:
        """The model, text and remaining arguments of `stream`, other than its shape."""
        request, devices = self._request, self.devices
        models = {
            s.slot: on_device(
                request.model, s.device, devices[: s.slot].count(s.device), request.compile
            )
            for s in placement.shares
        }
        if decoder and placement.decode_slot not in models:
            model_management.free_memory(sum(decoder), devices[placement.decode_slot])
        for device in dict.fromkeys(share.device for share in placement.shares):
            shares = [share for share in placement.shares if share.device == device]
            with model_management.cuda_device_context(device):
                model_management.load_models_gpu(
                    [models[share.slot] for share in shares],
                    memory_required=sum(share.plan.device_bytes for share in shares),
                )
        views = {slot: view_of(model) for slot, model in models.items()}
        first = views[placement.shares[0].slot]
        lossy = request.attention == EIGHT_BIT or (request.attention == "auto" and self.origin.fast)
        options = {
            "config": self.work.config,
            "noise": seeded_noise(request.seed, self.cut.continues),
            "prefix": self._prefix,
            "source": self._source,
            "negative": self._negative,
            "compile": request.compile,
            "attention": "8bit" if lossy else request.attention,
            "placement": placement,
            "on_step": self._live.on_step,
        }
        self._live.begin(self.work, placement, devices, self.origin.draft)
        placed = [views.get(slot, first) for slot in range(len(devices))]
        try:
            with model_management.cuda_device_context(first.device):
                yield placed, self.timeline, options
        finally:
            if any(share.plan.host_layers for share in placement.shares):
                release_pinned_memory()


def _given(latent: Latent | None, name: str) -> tuple[Tensor | None, Cut | None]:
    if latent is None:
        return None, None
    if not latent["samples"].any():
        raise ValueError(
            f"{name} is an empty LATENT. Leave it unconnected: the HiAR samplers take their size "
            "and length from their own fields"
        )
    return from_latent(latent, name)
