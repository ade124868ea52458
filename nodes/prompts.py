"""Prompts over time. Events ride on stock CONDITIONING, so a sampler has one text input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..hiar_core.geometry import MAX_SECONDS
from ..hiar_core.prompt_files import parse_timeline
from ..hiar_core.timeline import Timeline

Conditioning = list[list[Any]]
APPEND, REPLACE = "append", "replace"
_EVENTS = "hiar_events"


@dataclass(frozen=True)
class _Event:
    seconds: float
    text: Tensor
    append: bool
    refresh: bool


def encode(clip: Any, text: str) -> Tensor:
    return _only(clip.encode_from_tokens_scheduled(clip.tokenize(text)))[0]


def _tokens(text: Tensor) -> Tensor:
    """[B, tokens, width] without its padding, which Conditioning (Concat) leaves in the middle."""
    return text[:, text.ne(0).any(2).any(0)].cpu()


def appended(standing: Tensor, event: Tensor, limit: int) -> Tensor:
    """The standing prompt gives way to stay under `limit` tokens, so some padding is left."""
    if event.shape[2] != standing.shape[2]:
        raise ValueError("an event and its standing prompt need the same text encoder")
    event, batch = _tokens(event), max(len(standing), len(event))
    parts = (standing[:, : max(0, limit - 1 - event.shape[1])], event)
    return torch.cat([part.expand(batch, -1, -1) for part in parts], 1)


def timeline_of(
    conditioning: Conditioning, limit: int, batch: int, start: float, notice: Callable[[str], None]
) -> Timeline:
    """Cut to `limit` tokens, for at least `batch` videos, with times counted from `start`."""
    standing, extras = _only(conditioning)
    standing = _tokens(standing)

    def fitted(text: Tensor) -> Tensor:
        if text.shape[1] > limit:
            notice(f"A prompt of {text.shape[1]} tokens was cut to the model's {limit}.")
        return text[:, :limit].expand(batch if len(text) == 1 else -1, -1, -1)

    timeline = Timeline(fitted(standing), start)
    for event in extras.get(_EVENTS, ()):
        text = appended(standing, event.text, limit) if event.append else _tokens(event.text)
        timeline.at(event.seconds, fitted(text), refresh=event.refresh)
    return timeline


def _only(conditioning: Conditioning) -> list[Any]:
    if len(conditioning) != 1:
        raise ValueError(
            f"this CONDITIONING holds {len(conditioning)} prompts, and the HiAR nodes take one: "
            "join them with Conditioning (Concat), or give them times with HiAR Prompt Event"
        )
    return conditioning[0]


def _with_events(conditioning: Conditioning, events: Sequence[_Event]) -> Conditioning:
    text, extras = _only(conditioning)
    return [[text, extras | {_EVENTS: (*extras.get(_EVENTS, ()), *events)}]]


def _event_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "mode",
            options=[APPEND, REPLACE],
            tooltip="Whether an event is added to the standing prompt or takes its place. Either "
            "way it ends the event before it.",
        ),
        io.Boolean.Input(
            "refresh",
            default=True,
            advanced=True,
            tooltip="Recompute the remembered window under the new text, so that it shows sooner.",
        ),
    ]


class HiARPromptEvent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARPromptEvent",
            display_name="HiAR Prompt Event",
            category="HiAR",
            description="Changes the prompt from a given second on. Chain one for each change.",
            inputs=[
                io.Conditioning.Input(
                    "conditioning", tooltip="The standing prompt, or the event before this one."
                ),
                io.Conditioning.Input("event", tooltip="What happens."),
                io.Float.Input(
                    "seconds",
                    default=5,
                    min=0,
                    max=MAX_SECONDS,
                    step=0.25,
                    round=0.01,
                    tooltip="When, in seconds. It takes over with the next block, within 0.75 s.",
                ),
                *_event_inputs(),
            ],
            outputs=[io.Conditioning.Output()],
        )

    @classmethod
    def execute(
        cls,
        conditioning: Conditioning,
        event: Conditioning,
        seconds: float,
        mode: str,
        refresh: bool,
    ) -> io.NodeOutput:
        added = _Event(seconds, _only(event)[0], mode == APPEND, refresh)
        return io.NodeOutput(_with_events(conditioning, [added]))


class HiARTextTimeline(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARTextTimeline",
            display_name="HiAR Text Timeline",
            category="HiAR",
            description="Encodes a standing prompt and a list of events, one a line.",
            search_aliases=["prompt schedule", "prompt travel"],
            inputs=[
                io.Clip.Input("clip", tooltip="umT5, loaded as type wan."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    placeholder="The scene, which stands throughout",
                    tooltip="The standing prompt. It may be empty if an event starts at 0:00.",
                ),
                io.String.Input(
                    "timeline",
                    multiline=True,
                    placeholder="0:05 the cat jumps",
                    tooltip="A time (minutes:seconds, or 7.5s) and an event on each line.",
                ),
                *_event_inputs(),
            ],
            outputs=[io.Conditioning.Output()],
        )

    @classmethod
    def execute(
        cls, clip: Any, prompt: str, timeline: str, mode: str, refresh: bool
    ) -> io.NodeOutput:
        prompt, lines = prompt.strip(), parse_timeline(timeline.lstrip("\ufeff"))
        if not prompt and lines[0].seconds:
            raise ValueError("give a prompt, or start the timeline with a line at 0:00")
        before = prompt if mode == APPEND else ""
        events = [
            _Event(seconds, encode(clip, f"{before} {text}".strip()), False, refresh)
            for seconds, text in lines
        ]
        standing = encode(clip, prompt) if prompt else events[0].text
        return io.NodeOutput(_with_events([[standing, {}]], events))
