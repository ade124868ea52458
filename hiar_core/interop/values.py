"""ComfyUI's LATENT, CONDITIONING and CLIP values as the library's, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ..base.codec import TextEncoder
from ..job.latent_video import LatentVideo
from ..job.prompts import encode_prompts, tokens_of
from ..job.request import Embedding, Event, VideoRequest
from ..wan.text import MAX_TOKENS

Latent = dict[str, Any]
Conditioning = list[list[Any]]
_VIDEO, _EVENTS = "hiar", "hiar_events"


def to_latent(video: LatentVideo) -> Latent:
    samples = video.latent_format.denormalise(video.latents)
    return {"samples": samples, _VIDEO: (samples, video)}


def from_latent(latent: Latent) -> LatentVideo:
    """Our own video, to the bit, unless a stock node has changed the samples and kept our key."""
    samples, video = latent.get(_VIDEO, (None, None))
    return video if samples is latent["samples"] else LatentVideo.of(latent["samples"], video)


def starting_latent(latent: Latent | None, name: str) -> LatentVideo | None:
    """What a sampler is to start from, if the input `name` is connected."""
    if latent is not None and not latent["samples"].any():
        raise ValueError(
            f"{name} is an empty LATENT. Leave it unconnected: the HiAR samplers take their size "
            "and length from their own fields"
        )
    return None if latent is None else from_latent(latent)


def _only(conditioning: Conditioning) -> list[Any]:
    if len(conditioning) != 1:
        raise ValueError(
            f"this CONDITIONING holds {len(conditioning)} prompts, and the HiAR nodes take one: "
            "join them with Conditioning (Concat), or give them times with HiAR Prompt Event"
        )
    return conditioning[0]


def embedding_of(conditioning: Conditioning, words: str | None) -> Embedding:
    return Embedding(_only(conditioning)[0], words)


def events_of(conditioning: Conditioning) -> tuple[Event, ...]:
    return _only(conditioning)[1].get(_EVENTS, ())


def with_events(conditioning: Conditioning, events: Sequence[Event]) -> Conditioning:
    tokens, extras = _only(conditioning)
    return [[tokens, extras | {_EVENTS: (*events_of(conditioning), *events)}]]


def encoder_of(clip: Any) -> TextEncoder:
    def encode(prompts: Sequence[str]) -> Tensor:
        encoded = (clip.encode_from_tokens_scheduled(clip.tokenize(words)) for words in prompts)
        return pad_sequence([_only(each)[0][0].cpu() for each in encoded], batch_first=True)

    return encode


def conditioning_of(request: VideoRequest, clip: Any) -> Conditioning:
    """A request's prompt and events, padded as the stock samplers expect of umT5."""
    request.check_can_start()
    (encoded,) = encode_prompts([request], lambda: encoder_of(clip), MAX_TOKENS)
    tokens = tokens_of(encoded.prompt)
    padded = functional.pad(tokens, (0, 0, 0, max(0, MAX_TOKENS - tokens.shape[1])))
    return with_events([[padded, {}]], encoded.events)
