import base64
import io
import threading

import pytest
import torch
from PIL import Image

from hiar_core import RunOptions, VideoRequest, plan
from hiar_core.job.preview import LivePreview, linear_draft

JOB = VideoRequest("a red ball", model="demo", seconds=2)


def watched(run, order="block_first", **options):
    """The result of `run` on a job and a preview, and all that the preview sent."""
    messages, before = [], set(threading.enumerate())
    preview = LivePreview(messages.append, **options)
    result = run(plan(JOB, RunOptions(order=order)), preview)
    preview.end("finished")
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    return result, messages


def news(messages, key):
    return [item for message in messages for item in message.get(key, ())]


@pytest.mark.parametrize("order", ["block_first", "step_first"])
def test_every_step_and_the_final_draft_of_every_block_is_sent(order):
    grey = linear_draft([[0, 0, 0]] * 16, [0, 0.5, -0.5])
    _, messages = watched(lambda job, p: job.latents(p), order, pictures=True, draw=grey)
    assert sorted(news(messages, "cells")) == [(b, s, 0) for b in range(3) for s in range(4)]
    finals = {each["index"]: each for each in news(messages, "pictures") if each["final"]}
    assert sorted(finals) == [0, 1, 2] and finals[1]["length"] == 12
    picture = Image.open(io.BytesIO(base64.b64decode(finals[1]["jpeg"])))
    assert picture.getpixel((0, 0)) == pytest.approx((127, 191, 63), abs=3)
    assert (messages[-1]["fps"], messages[-1]["grid"]["inOrder"]) == (16, order == "block_first")


def test_without_drafts_the_pictures_are_the_decoded_frames():
    _, messages = watched(lambda job, p: job.write("a.mp4", p), pictures=True)
    assert [(p["index"], p["count"]) for p in news(messages, "pictures")] == [
        (0, 9),
        (1, 12),
        (2, 11),
    ]


def test_a_preview_that_fails_or_is_off_leaves_the_video_as_it_is(caplog):
    def latents(job, preview):
        return job.latents(preview).latents

    broken, _ = watched(latents, pictures=True, draw=lambda _: 1 / 0)
    plain, messages = watched(latents, pictures=False)
    assert torch.equal(broken, plain) and "The preview failed" in caplog.text
    assert not news(messages, "cells") and "fps" in messages[-1]["speed"]
