"""A way for the browser that queued an endless run to change its prompt or finish it."""

import queue
import secrets
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web
from server import PromptServer

MAX_PROMPT_CHARACTERS = 20_000


@dataclass
class Wheel:
    token: str = field(default_factory=secrets.token_urlsafe)
    """Sent to one client only, so that no other can steer."""
    prompts: queue.SimpleQueue[str] = field(default_factory=queue.SimpleQueue)
    finished: bool = False


_wheels: dict[str, Wheel] = {}
last_steered = ""
"""The token of the last run that someone steered."""


@contextmanager
def steerable() -> Generator[Wheel, None, None]:
    wheel = Wheel()
    _wheels[wheel.token] = wheel
    try:
        yield wheel
    finally:
        del _wheels[wheel.token]


async def _steer(request: web.Request) -> web.Response:
    global last_steered
    form = await request.post()
    wheel, prompt = _wheels.get(str(form.get("token"))), str(form.get("prompt", "")).strip()
    if wheel is None:
        return web.Response(status=404, text="That run has ended.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        return web.Response(status=400, text=f"The limit is {MAX_PROMPT_CHARACTERS} characters.")
    last_steered = wheel.token
    if prompt:
        wheel.prompts.put(prompt)
    wheel.finished |= "finish" in form
    return web.Response(status=204)


def add_route() -> None:
    PromptServer.instance.routes.post("/hiar/steer")(_steer)
