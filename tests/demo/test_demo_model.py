"""The shipped weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw

import hiar_core.demo
from hiar_core import Timeline, load_model, stream
from hiar_core.base.geometry import WAN21
from hiar_core.demo import world
from hiar_core.demo.ball import track
from hiar_core.demo_parts.vocabulary import Vocabulary
from hiar_core.metrics import measure
from hiar_core.parts import load_codec

UNSEEN = 2_000_000
text = Vocabulary()


@pytest.fixture(scope="module")
def model():
    return load_model("demo", "cpu", torch.float32)


@pytest.fixture(scope="module")
def codec():
    return load_codec("demo", "cpu", torch.float32)


@pytest.fixture(scope="module")
def play(model, codec):
    def play(prompts, seconds, network=model, **options):
        shape, decode = (WAN21.latent_frames(seconds * WAN21.fps), 8, 8), codec.decoding()
        blocks = stream(network, prompts, shape=shape, **options)
        return torch.cat([decode(block) for block in blocks], 1)

    return play


def share(mask):
    return float(mask.float().mean())


def test_the_weights_fit_in_eight_megabytes():
    files = list(Path(hiar_core.demo.__file__).parent.glob("*.safetensors"))
    assert len(files) == 3
    assert sum(file.stat().st_size for file in files) < 8e6


def test_each_prompt_gives_a_moving_ball_of_its_colour(play):
    for colour, video in zip(world.COLOURS, play(text(world.PROMPTS), 2), strict=True):
        assert share(track(video).shows(colour)) > 0.9
        assert measure(video).moving


def test_the_teacher_draws_the_prompted_ball(play):
    teacher = load_model("demo-teacher", "cpu", torch.float32)
    videos = play(text(world.PROMPTS * 2), 2, teacher, negative=text([""]))
    shown = [track(v).shows(name) for name, v in zip([*world.COLOURS] * 2, videos, strict=True)]
    assert share(torch.cat(shown)) > 0.9


def test_after_a_minute_the_ball_is_as_red_as_large_and_as_lively(play):
    for video in play(text(["a red ball"] * 2), 60):
        first, last = track(video[: 5 * WAN21.fps]), track(video[-5 * WAN21.fps :])
        assert share(track(video).shows("red")) > 0.97
        assert (first.colour.mean(0) - last.colour.mean(0)).abs().max() < 20
        assert last.radius.mean().item() == pytest.approx(first.radius.mean().item(), rel=0.15)
        assert last.steps.mean().item() == pytest.approx(first.steps.mean().item(), rel=0.3)
        assert last.steps.mean().item() == pytest.approx(world.SPEED, rel=0.3)


@pytest.mark.parametrize("refresh", [True, False])
def test_the_colour_changes_within_a_second_of_a_new_prompt(refresh, play):
    pairs = [(old, new) for old in world.COLOURS for new in world.COLOURS if old != new]
    before, after = (
        text([f"a {name} ball" for name in names]) for names in zip(*pairs, strict=True)
    )
    videos = play(Timeline(before).at(2, after, refresh=refresh), 4)
    for (old, new), ball in zip(pairs, map(track, videos), strict=True):
        assert share(ball.shows(old)[: 2 * WAN21.fps]) > 0.9
        assert share(ball.shows(new)[3 * WAN21.fps :]) > 0.9


@pytest.mark.parametrize(
    ("given", "seen"), [(1, "clean"), (6, "clean"), (7, "clean"), (6, "noised")]
)
def test_a_prefix_goes_on_without_a_jump(given, seen, model, codec, play):
    join, config = WAN21.video_frames(given), replace(model.settings, prefix_context=seen)
    prompts, clips = zip(*(world.clip(UNSEEN + i, join) for i in range(4)), strict=True)
    prefix = codec.encoding()(torch.stack(clips))
    for ball in map(track, play(text(prompts), 3, prefix=prefix, config=config)):
        assert ball.steps[join - 1] < 3 * world.SPEED
        assert ball.steps[join:].mean() > world.SPEED / 2


def test_a_drawn_picture_starts_the_ball_where_it_has_it(codec, play):
    picture = Image.new("RGB", (64, 64), (80, 80, 80))
    ImageDraw.Draw(picture).ellipse((36, 12, 52, 28), fill=(220, 30, 30))
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(1, 1, 64, 64, 3)
    ball = track(play(text(["a red ball"]), 1, prefix=codec.encoding()(pixels))[0])
    assert ball.shows("red").all()
    assert (ball.centre[:2] - torch.tensor([44.5, 20.5])).norm(dim=1).max() < 3 * world.SPEED
