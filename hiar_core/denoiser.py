"""A model as one run uses it: its kernels, its prompts' keys and its guidance."""

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from .cache import Cache
from .devices import upload
from .flow import guide
from .wan.attention import SDPA, Kernel, prioritised
from .wan.layer import EAGER, Halves, Text
from .wan.transformer import WanTransformer, full_attention

PROMPTS_KEPT = 2  # at a change of prompt, one stage commits the old while another starts the new


@dataclass(frozen=True)
class Clip:
    """A block as one pass sees it."""

    start: int
    latents: Tensor
    timesteps: list[float]
    text: Tensor


class Denoiser:
    """Shared by the stages on one device, so that a prompt's keys are worked out once.

    With `guidance` other than 1, each pass runs the prompt and `negative` as one double batch.
    """

    def __init__(
        self,
        model: WanTransformer,
        *,
        kernel: Kernel = SDPA,
        halves: Halves = EAGER,
        guidance: float = 1,
        negative: Tensor | None = None,
    ) -> None:
        self.device, self.kernel = model.device, kernel
        self._model, self._halves, self._guidance = model, halves, guidance
        self._uncached = partial(full_attention, kernel=kernel)

        @lru_cache(PROMPTS_KEPT)
        def prepare(text: Tensor, batch: int) -> Text:
            prompts = [text] if guidance == 1 or negative is None else [text, negative]
            return Text(torch.cat([model.pad_text(p).expand(batch, -1, -1) for p in prompts]))

        self._prepare = prepare

    def __call__(
        self, cache: Cache | None, *, commit: Clip | None = None, denoise: Clip | None = None
    ) -> Tensor:
        """One pass, which commits a block, denoises one, or does both for neighbours with one text.

        Returns the velocity of `denoise`.
        """
        clips = [clip for clip in (commit, denoise) if clip]
        first, guided = clips[0], self._guidance != 1
        latents = torch.cat([clip.latents for clip in clips], 2)
        timesteps = torch.tensor([[t for clip in clips for t in clip.timesteps]], device="cpu")
        with prioritised(self.kernel):
            velocity = self._model(
                torch.cat([latents, latents]) if guided else latents,
                upload(timesteps, self.device),
                self._prepare(first.text, len(latents)),
                cache.open(first.start, latents.shape[2]) if cache else self._uncached,
                start=first.start,
                skip=commit.latents.shape[2] if commit else 0,
                halves=self._halves,
            ).to(latents.dtype)
        return guide(velocity, self._guidance) if guided else velocity
