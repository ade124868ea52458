"""From a job's words to a timeline of encoded prompts, typed ones included."""

import logging
import sys
import threading

from torch import Tensor

from ..codec import TextEncoder
from ..parts import load_text_encoder
from ..timeline import Timeline
from .jobs import Job
from .recipe import Recipe

log = logging.getLogger(__name__)


def encode_prompts(
    encoder: TextEncoder, recipe: Recipe, job: Job, delay: float
) -> tuple[Timeline, Tensor | None]:
    """The timeline, with its events `delay` seconds later, and the negative prompt if needed."""
    direction = recipe.options.direction
    standing, later = job.prompt, job.events
    if later and not later[0].seconds:
        standing, later = _wording(recipe, job, later[0].text), later[1:]
    texts = [standing, *(_wording(recipe, job, event.text) for event in later)]
    guided = recipe.config.guidance != 1
    if guided:
        texts.append(direction.negative or recipe.checkpoint.card.negative_prompt)
    encoded = encoder(texts).split(1)
    timeline = Timeline(encoded[0])
    for event, text in zip(later, encoded[1:], strict=False):
        timeline.at(delay + event.seconds, text, refresh=direction.refresh)
    return timeline, encoded[-1] if guided else None


def follow_keyboard(recipe: Recipe, job: Job, timeline: Timeline) -> None:
    """Make each line of standard input an event, from the next block on."""
    encoder = load_text_encoder(recipe.text_encoder, "cpu")  # the GPU holds the caches by now

    def listen() -> None:
        # Not sys.stdin itself: a thread that waits in it holds a lock that exiting needs.
        with open(sys.stdin.fileno(), encoding=sys.stdin.encoding, closefd=False) as keyboard:
            for typed in keyboard:
                try:
                    if line := typed.strip():
                        text = encoder([_wording(recipe, job, line)])
                        seconds = timeline.change(text, refresh=recipe.options.direction.refresh)
                        log.info("From %g s: %s", seconds, line)
                except ValueError as error:
                    log.warning("%s", error)

    log.info("Type a line and press Enter to change what happens.")
    threading.Thread(target=listen, daemon=True).start()


def _wording(recipe: Recipe, job: Job, event: str) -> str:
    return event if recipe.options.direction.replace else f"{job.prompt} {event}".strip()
