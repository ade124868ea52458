import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from hiar_core.demo import world
from hiar_core.metrics import measure, plot
from hiar_core.metrics.motion import Motion
from hiar_core.metrics.statistics import Statistic, laplacian_variance, saturation

FRAMES = 30
TEXTURE = gaussian_filter(np.random.default_rng(0).random((96, 128, 3)), (2, 2, 0), mode="wrap")
TEXTURE = 128 + 30 * (TEXTURE - TEXTURE.mean()) / TEXTURE.std()


def video(change=lambda frame, done: frame, pan=2, frames=FRAMES):
    for i in range(frames):
        yield change(np.roll(TEXTURE, pan * i, 1), i / frames).clip(0, 255).astype(np.uint8)


def fade(frame, done):
    return frame * (1 - 0.9 * done)


def saturate(frame, done):
    grey = frame.mean(-1, keepdims=True)
    return grey + (frame - grey) * (1 + 2 * done)


def blur(frame, done):
    return gaussian_filter(frame, (4 * done, 4 * done, 0))


def flicker(frame, done):
    return frame + 20 * np.sin(40 * done)


def test_a_steady_moving_scene_scores_near_zero():
    report = measure(video())
    assert report.drift < 0.02
    assert report.moving


@pytest.mark.parametrize(
    ("change", "cause"),
    [(fade, "laplacian_variance"), (saturate, "saturation"), (blur, "laplacian_variance")],
)
def test_a_decaying_scene_scores_high_and_names_the_cause(change, cause):
    report = measure(video(change))
    assert report.drift > 0.25
    assert max(report.components, key=report.components.get) == cause


@pytest.mark.parametrize("pan", [1, 2, 4])
def test_motion_is_the_speed_in_shorter_sides_a_second(pan):
    report = measure(video(pan=pan, frames=9))
    assert report.motion == pytest.approx(pan * 16 / 96, rel=0.2)
    assert report.moving == (pan > 1)


def test_a_small_ball_on_a_plain_ground_moves_at_its_own_speed():
    report = measure(world.clip(0, 33)[1])
    assert report.motion == pytest.approx(world.SPEED * 16 / world.SIZE, rel=0.2)


@pytest.mark.parametrize("change", [lambda frame, done: frame, fade, flicker])
def test_a_frozen_scene_has_no_motion_even_as_its_light_changes(change):
    report = measure(video(change, pan=0))
    assert report.motion < 0.01
    assert not report.moving


def test_the_score_is_the_documented_formula():
    levels = iter(np.repeat([1, 3, 2, 6, 8], 2))
    known = Statistic("known", lambda frame: next(levels), scale=4)
    report = measure([np.zeros((8, 8, 3), np.uint8)] * 10, [known])
    assert report.series["known"] == [1, 3, 2, 6, 8]
    assert report.slopes["known"] == pytest.approx(1.7)
    assert report.components == pytest.approx(
        {"saturation": 0, "laplacian_variance": 0, "known": 1.7}
    )
    assert report.drift == pytest.approx(1.7 / 3)


def test_a_paired_statistic_sees_adjacent_frames_from_a_reused_buffer():
    seen, buffer = [], np.zeros((8, 8, 3), np.uint8)

    def frames():
        for level in range(18):
            buffer[:] = level
            yield buffer

    def read(before, after):
        seen.append((before.max(), after.max()))
        return 0

    measure(frames(), [Statistic("pairs", read, scale=1, paired=True, stride=4)])
    assert seen == [(0, 1), (4, 5), (8, 9), (12, 13), (16, 17)]


def test_the_two_statistics_have_their_textbook_values():
    assert saturation(np.array([[[200, 100, 50], [0, 0, 0]]], np.uint8)) == pytest.approx(0.375)
    dot = np.zeros((5, 5, 3), np.uint8)
    dot[2, 2] = 10
    assert laplacian_variance(dot) == pytest.approx((40**2 + 4 * 10**2) / 25)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(5, 7), st.sampled_from([1, 3, 256]))
def test_any_small_or_black_video_gives_finite_numbers(height, width, frames, levels):
    pixels = np.random.default_rng(0).integers(levels, size=(frames, height, width, 3))
    report = measure(pixels.astype(np.uint8))
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["drift"] >= 0
    assert levels > 1 or report.drift == report.motion == 0


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "too short"),
        (torch.zeros(4, 8, 8, 3, dtype=torch.uint8), "has 4 frames"),
        (torch.zeros(9, 8, 8, 3), "uint8 RGB"),
        ([np.zeros((side, 8, 3), np.uint8) for side in (8, 8, 9)], "changes size at frame 3"),
    ],
)
def test_frames_that_cannot_be_measured_are_refused(frames, message):
    with pytest.raises(ValueError, match=message):
        measure(frames)


def test_memory_does_not_grow_with_length():
    def peak(frames):
        tracemalloc.start()
        measure(np.full((64, 64, 3), 90, np.uint8) for _ in range(frames))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(5)  # imports
    assert peak(1000) - peak(50) < 10 * 64 * 64 * 3


def test_a_video_moves_when_a_quarter_of_its_frames_do():
    motion = Motion()
    motion.speeds.extend([0.19] * 9 + [0.18] * 30)
    assert not motion.moving
    motion.speeds[-1] = 0.19
    assert motion.moving


def test_the_plot_takes_any_label_as_text():
    report = measure(video(frames=5))
    picture = plot({r"_$\frac{$.mp4": report, "b" * 300: report})
    assert picture.dtype == np.uint8
    assert picture.shape[2] == 3
    assert (picture == (255, 127, 14)).all(-1).any()  # the second video's colour


def test_a_trace_of_colour_in_black_is_not_saturation():
    frames = np.zeros((32, 8, 8, 3), np.uint8)
    frames[:16, ..., 0] = 3
    assert measure(frames).saturation < 0.05


def test_a_video_that_freezes_says_so():
    frames = list(video(frames=10))
    report = measure(frames + frames[-1:] * 20)
    assert report.motion_series[0] == pytest.approx(2 * 16 / 96, rel=0.2)
    assert report.motion_series[2:] == [0, 0, 0]
    assert "0.000 at last" in str(report)
