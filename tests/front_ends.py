"""Videos that are described once for each front end: a request, flags and a ComfyUI graph."""

from pathlib import Path

import torch
from PIL import Image

from hiar_core import Event, SamplerChanges, VideoRequest
from hiar_core.demo.world import COLOURS, Scene
from hiar_core.video import VideoWriter, read_frames

TIMELINE = "0:01 blue\n2.5s green"
EVENTS = [Event(1, "blue"), Event(2.5, "green")]

CASES = {
    "text": ({"seconds": 2, "seed": 7}, "--seconds 2 --seed 7"),
    "timeline": ({"seconds": 4, "events": EVENTS}, "--seconds 4 --timeline story.txt"),
    "image": ({"seconds": 1, "image": "photo.png"}, "--seconds 1 --image photo.png"),
    "continue": (
        {"seconds": 3, "continue_from": "ball.mp4", "events": EVENTS},
        "--seconds 3 --continue ball.mp4 --timeline story.txt",
    ),
    "source": ({"source": "ball.mp4"}, "--source ball.mp4"),
    "part of a source": ({"seconds": 1.1, "source": "ball.mp4"}, "--seconds 1.1 --source ball.mp4"),
    "guided": (
        {"seconds": 1, "size": (96, 48), "sampler": SamplerChanges(context="clean", guidance=2)},
        "--seconds 1 --size 96x48 --context clean --guidance 2",
    ),
}
"""The fields of each request, and the same as flags."""


def write_inputs(folder):
    frames = Scene(COLOURS["red"], 8, 0.5, (18, 44), (1.2, -0.9)).render(45)
    photo = Image.fromarray(frames[0].numpy()).resize((150, 110)).convert("RGBA")
    photo.paste((0, 255, 0, 100), (0, 0, 150, 20))
    photo.save(Path(folder, "photo.png"))
    Path(folder, "story.txt").write_text(TIMELINE)
    with VideoWriter(Path(folder, "ball.mp4"), 64, 64, overwrite=True) as writer:
        writer.write(frames)


def request_of(case):
    return VideoRequest("a red ball", model="demo", dtype="float32", **CASES[case][0])


def flags_of(case):
    return [
        "generate",
        "a red ball",
        "--model",
        "demo",
        "--dtype",
        "float32",
        *CASES[case][1].split(),
    ]


def frames_of(path):
    return torch.stack(list(read_frames(path, fps=None)))
