from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hiar_core.demo import fit_codec, world
from hiar_core.demo.ball import track
from hiar_core.demo_parts.vocabulary import Vocabulary, colour_of
from hiar_core.parts import load_codec


@pytest.fixture(scope="module")
def codec():
    return load_codec("demo", "cpu", torch.float32)


def clips(count, frames):
    return torch.stack([world.clip(1_000_000 + i, frames)[1] for i in range(count)])


def error(codec, frames):
    return (codec.decoding()(codec.encoding()(frames)).float() - frames).square().mean().sqrt()


@given(st.integers(0, 2**40))
def test_a_clip_shows_its_prompt_and_its_scene(index):
    prompt, frames = world.clip(index, 40)
    scene, ball = world.scene(index), track(frames)
    assert torch.equal(frames[:3], world.clip(index, 3)[1])
    assert ball.shows(colour_of(prompt)).all()
    assert (ball.centre - scene.path(40)).abs().max() < 0.5
    assert (ball.radius - scene.radius).abs().max() < 0.4


def test_the_tracker_takes_neither_nothing_nor_two_balls_nor_another_colour_for_the_ball():
    frames = world.clip(0, 1)[1]
    assert not track(frames).shows("yellow").any()
    assert not track(torch.zeros_like(frames)).shows("red").any()
    assert not track(torch.cat([frames, frames], 2)).shows("red").any()


@pytest.mark.parametrize(
    "prompt",
    ["BLUE", "A shiny blue-ish ball!", "a red ball. It turns blue", "一个blue球", "blue, tired"],
)
def test_other_words_are_ignored_and_the_last_colour_wins(prompt):
    text = Vocabulary()([prompt, "a blue ball", "a red ball"])
    assert torch.equal(text[0], text[1])
    assert not torch.equal(text[0], text[2])


def test_a_prompt_without_a_colour_is_told_the_words():
    with pytest.raises(ValueError, match="red, green, blue, yellow"):
        Vocabulary()(["a tired cat"])


def test_the_codec_keeps_the_world_sharp_in_latents_of_unit_scale(codec):
    frames = clips(24, 5)
    latents = codec.encoding()(frames)
    assert latents.shape == (24, 16, 2, 8, 8)
    assert abs(latents.mean()) < 0.15
    assert latents.std() == pytest.approx(1, abs=0.15)
    assert error(codec, frames) < 4


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (90, 140, 200)])
def test_the_codec_takes_other_sizes_and_plain_colours(codec, colour):
    assert error(codec, torch.tensor(colour, dtype=torch.uint8).expand(1, 5, 48, 96, 3)) < 12


@given(st.sets(st.integers(1, 4)))
def test_any_split_of_two_interleaved_streams_gives_the_same_result(codec, cuts):
    frames = clips(1, 17)
    latents = codec.encoding()(frames)
    encode, decode, other = codec.encoding(), codec.decoding(), codec.decoding()
    encoded, decoded = [], []
    for start, end in pairwise([0, *sorted(cuts), 5]):
        encoded.append(encode(frames[:, max(0, 4 * start - 3) : 4 * end - 3]))
        other(-latents)
        decoded.append(decode(latents[:, :, start:end]))
    torch.testing.assert_close(torch.cat(encoded, 2), latents)
    assert torch.equal(torch.cat(decoded, 1), codec.decoding()(latents))
    assert torch.cat(decoded, 1).shape == frames.shape


def test_frames_that_do_not_fill_latent_frames_are_refused(codec):
    with pytest.raises(ValueError, match=r"4n \+ 1"):
        codec.encoding()(clips(1, 4))


def test_fitting_sharpens_the_decoder_and_overwrites_nothing(tmp_path):
    state, path = torch.get_rng_state(), tmp_path / "codec.safetensors"
    fit_codec.main(path, steps=60, examples=24)
    assert torch.equal(state, torch.get_rng_state())
    fitted = load_codec(path, "cpu", torch.float32)
    sharpened = error(fitted, clips(4, 1))
    for weight in fitted.fine[-1].parameters():
        weight.zero_()
    assert sharpened < error(fitted, clips(4, 1))
    with pytest.raises(ValueError, match="exists"):
        fit_codec.main(path)
