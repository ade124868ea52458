"""A way for the browser that queued an endless run to change its prompt or finish it."""

from aiohttp import web

from ..hiar_core.job.observer import RunControl

MAX_PROMPT_CHARACTERS = 20_000

controls: dict[str, RunControl] = {}
"""Each running job's control, by a token that is sent to one client only."""
last_steered = ""
"""The token of the last run that someone steered."""


async def steer(request: web.Request) -> web.Response:
    global last_steered
    form = await request.post()
    token, prompt = str(form.get("token")), str(form.get("prompt", "")).strip()
    if (control := controls.get(token)) is None:
        return web.Response(status=404, text="That run has ended.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        return web.Response(status=400, text=f"The limit is {MAX_PROMPT_CHARACTERS} characters.")
    last_steered = token
    if prompt:
        control.submit(prompt)
    if "finish" in form:
        control.finish()
    return web.Response(status=204)
