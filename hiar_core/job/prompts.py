"""From a request's words to the tokens that the transformer reads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..base.codec import TextEncoder
from .request import Embedding, Event, VideoRequest, words_of

LazyEncoder = Callable[[], TextEncoder]
"""Gives the text encoder. It is not called if everything is encoded already."""


def encode_prompts(
    requests: Sequence[VideoRequest], encoder: LazyEncoder, limit: int
) -> list[VideoRequest]:
    """The requests with an `Embedding` for every text, from one call of the encoder if possible.

    If an appended event and its standing prompt fill the model's `limit` of tokens, the event is
    encoded alone and the standing prompt gives way, so that the event always takes effect.
    """
    wanted: list[str | Embedding | None] = []
    for request in requests:
        wanted += [None if _opens_with_event(request) else request.prompt, request.negative]
        wanted += [_wording(request.prompt, event) for event in request.events]
    tokens = _encode(encoder, wanted)

    def overflows(prompt: str | Embedding, event: Event) -> bool:
        wording = _wording(prompt, event)
        return (
            isinstance(wording, str) and wording != event.text and tokens[wording].shape[1] >= limit
        )

    late = [e.text for each in requests for e in each.events if overflows(each.prompt, e)]
    tokens |= _encode(encoder, late)

    def embedded(text: str | Embedding) -> Embedding:
        return Embedding(tokens[text], text) if isinstance(text, str) else text

    def encoded_event(request: VideoRequest, event: Event) -> Event:
        wording = _wording(request.prompt, event)
        if not (isinstance(wording, str) and isinstance(event.text, str)):
            return event
        whole, mode = tokens[wording], event.mode
        if overflows(request.prompt, event):
            whole = concatenated(embedded(request.prompt).tokens, tokens[event.text], limit)
        elif mode == "append" and words_of(request.prompt) is None:
            mode = "concat"
        return replace(event, text=Embedding(whole, event.text), mode=mode)

    def encoded(request: VideoRequest) -> VideoRequest:
        events = [encoded_event(request, event) for event in request.events]
        if _opens_with_event(request):
            prompt = Embedding(tokens_of(events[0].text), "")
        else:
            prompt = embedded(request.prompt)
        negative = None if request.negative is None else embedded(request.negative)
        return replace(request, prompt=prompt, events=events, negative=negative)

    return list(map(encoded, requests))


def _opens_with_event(request: VideoRequest) -> bool:
    """Whether the prompt is blank, so that the first event stands in for it."""
    return bool(request.events) and isinstance(request.prompt, str) and not request.prompt.strip()


def _wording(prompt: str | Embedding, event: Event) -> str | Embedding:
    """What to encode for an event."""
    standing = (words_of(prompt) or "").strip()
    if event.mode == "append" and standing and isinstance(event.text, str):
        return f"{standing} {event.text}".strip()
    return event.text


def _encode(encoder: LazyEncoder, texts: Iterable[object]) -> dict[str, Tensor]:
    """The tokens [1, tokens, width] of each of `texts` that is a string."""
    words = list(dict.fromkeys(text for text in texts if isinstance(text, str)))
    encoded = encoder()(words).split(1) if words else ()
    return dict(zip(words, map(_without_padding, encoded), strict=True))


def _without_padding(tokens: Tensor) -> Tensor:
    """`tokens` less every row of zeros, which joined prompts have in the middle too."""
    return tokens[:, tokens.ne(0).any(2).any(0)].cpu()


def tokens_of(text: str | Embedding) -> Tensor:
    """[B or 1, tokens, width] of a text from `encode_prompts`, without padding."""
    assert isinstance(text, Embedding)
    return _without_padding(text.tokens)


def event_tokens(prompt: str | Embedding, event: Event, limit: int) -> Tensor:
    """The whole prompt from an encoded event on."""
    if event.mode == "concat" and words_of(prompt) != "":
        return concatenated(tokens_of(prompt), tokens_of(event.text), limit)
    return tokens_of(event.text)


def concatenated(standing: Tensor, event: Tensor, limit: int) -> Tensor:
    """Two encodings as one. The first gives way to stay under `limit` and leave some padding."""
    if event.shape[2] != standing.shape[2]:
        raise ValueError("an event and its standing prompt need the same text encoder")
    parts = (_without_padding(standing)[:, : max(0, limit - 1 - event.shape[1])], event)
    return torch.cat([part.expand(max(map(len, parts)), -1, -1) for part in parts], 1)
