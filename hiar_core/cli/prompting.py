"""From a job's words to a timeline of encoded prompts, typed ones included."""

import logging
import sys
import threading
from collections.abc import Iterator

from torch import Tensor

from ..codec import TextEncoder
from ..parts import load_text_encoder
from ..timeline import Timeline
from .jobs import Job
from .recipe import Recipe

log = logging.getLogger(__name__)

JOBS_AT_ONCE = 32  # each call of the encoder reads all 11 GB of its weights


def encode_prompts(
    encoder: TextEncoder, recipe: Recipe, jobs: list[Job], delay: float
) -> Iterator[tuple[Job, Timeline, Tensor | None]]:
    """Each job's timeline, with events `delay` seconds later, and its negative prompt if needed.

    Encoding happens between runs, so the encoder never shares a GPU with a cache.
    """
    direction, negative = recipe.options.direction, None
    if recipe.config.guidance != 1:
        negative = direction.negative or recipe.checkpoint.card.negative_prompt
    for first in range(0, len(jobs), JOBS_AT_ONCE):
        scripts = [(job, _script(recipe, job)) for job in jobs[first : first + JOBS_AT_ONCE]]
        words = [text for _, script in scripts for text in script.values()]
        words = list(dict.fromkeys(words if negative is None else [*words, negative]))
        encoded = dict(zip(words, encoder(words).split(1), strict=True))
        for job, script in scripts:
            timeline = Timeline(encoded[script.pop(0)], start=delay)
            for seconds, text in script.items():
                timeline.at(seconds, encoded[text], refresh=direction.refresh)
            yield job, timeline, None if negative is None else encoded[negative]


def _script(recipe: Recipe, job: Job) -> dict[float, str]:
    """The whole prompt from each second on."""
    return {0: job.prompt} | {e.seconds: _wording(recipe, job, e.text) for e in job.events}


def follow_keyboard(recipe: Recipe, job: Job, timeline: Timeline) -> None:
    """Make each line of standard input an event, from the next block on."""
    encoder = load_text_encoder(recipe.text_encoder, "cpu")  # the GPU holds the caches by now

    def listen() -> None:
        # Not sys.stdin itself: a thread that waits in it holds a lock that exiting needs.
        stdin = sys.stdin
        with open(stdin.fileno(), encoding=stdin.encoding, errors="replace", closefd=False) as keys:
            for typed in keys:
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
