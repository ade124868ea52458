import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hiar_core.video import count_frames, fit, read_frames, read_image

CORNER = np.zeros((32, 48, 3), np.uint8)
CORNER[:16, :16] = 255


def clip(path, frames, *, rate=16, times=None, pix_fmt="yuv444p", **tags):
    """Lossless H.264 of RGB [H, W, 3] or planar YUV [3, H, W] frames; `times` in milliseconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"qp": "0"})
        codec, planar = stream.codec_context, len(frames[0]) == 3
        codec.height, codec.width = frames[0].shape[planar : planar + 2]
        codec.pix_fmt, codec.time_base = pix_fmt, Fraction(1, 1000 if times else rate)
        for name, value in tags.items():
            setattr(codec, name, value)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="yuv444p" if planar else "rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def numbered(count):
    return [np.full((17, 23, 3), 4 * index, np.uint8) for index in range(count)]


def numbers(frames):
    return [round(int(frame[0, 0, 1]) / 4) for frame in frames]


@pytest.mark.parametrize("rate", [8, 16, 25, 30, 60])
def test_a_second_at_any_rate_gives_sixteen_frames_on_time(tmp_path, rate):
    path = clip(tmp_path / "视频 a.mp4", numbered(rate), rate=rate)
    shown = numbers(read_frames(path))
    assert (len(shown), shown[0]) == (16, 0)
    assert all(abs(n + 0.5 - (i + 0.5) * rate / 16) <= 0.5 for i, n in enumerate(shown) if i)
    assert numbers(read_frames(io.BytesIO(path.read_bytes()), fps=None)) == list(range(rate))
    assert next(read_frames(path)).shape == (17, 23, 3)
    assert (count_frames(path), numbers(read_frames(path, first=5))) == (16, shown[5:])


def test_a_tag_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = clip(tmp_path / "old.mkv", numbered(4))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    assert numbers(read_frames(path)) == [0, 1, 2, 3]


def test_a_variable_rate_holds_and_drops_frames_as_a_player_does(tmp_path):
    path = clip(tmp_path / "a.mkv", numbered(5), times=[1000, 1250, 1260, 1270, 1500])
    assert numbers(read_frames(path))[:9] == [0] * 4 + [3] * 4 + [4]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), np.rot90(CORNER, -1)),  # a phone held upright
        ((0, -1, 1, 0), np.rot90(CORNER)),
        ((-1, 0, 0, -1), np.rot90(CORNER, 2)),
        ((-1, 0, 0, 1), CORNER[:, ::-1]),
        ((0, 1, 1, 0), CORNER.swapaxes(0, 1)),
    ],
)
def test_rotation_and_mirroring_are_applied(tmp_path, matrix, shown):
    data = bytearray(clip(tmp_path / "a.mp4", [CORNER]).read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    assert np.array_equal(next(read_frames(io.BytesIO(data))) > 128, shown > 128)


def test_wide_pixels_are_made_square(tmp_path):
    path = clip(tmp_path / "a.mp4", [CORNER], sample_aspect_ratio=Fraction(2))
    assert next(read_frames(path)).shape == (32, 96, 3)
    assert (next(read_frames(path, (64, 32)))[0, :, 0] > 128).sum() == 16


@pytest.mark.parametrize(
    ("width", "tag", "full", "red", "blue"),
    [
        (16, 1, False, 0.2126, 0.0722),
        (16, 1, True, 0.2126, 0.0722),
        (1280, 6, False, 0.299, 0.114),
        (16, 9, False, 0.2627, 0.0593),
        (16, 2, False, 0.299, 0.114),  # untagged and small
        (1280, 2, False, 0.2126, 0.0722),  # untagged and large
    ],
)
def test_colours_follow_the_tags(tmp_path, width, tag, full, red, blue):
    r, g, b = colour = np.array([220, 40, 90])
    y = red * r + (1 - red - blue) * g + blue * b
    yuv = np.array([y, (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if full else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    planes = np.tile(yuv.round().astype(np.uint8)[:, None, None], (1, 16, width))
    path = clip(tmp_path / "a.mp4", [planes], colorspace=tag, color_range=1 + full)
    assert np.abs(next(read_frames(path))[8, 8].numpy() - colour).max() <= 2


@pytest.mark.parametrize("content", [None, b"", b"<html>not a video</html>"])
def test_a_file_that_is_no_video_or_image_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    for read in (lambda path: next(read_frames(path)), read_image):
        with pytest.raises(ValueError, match=r"can't read .*a\.mp4"):
            read(tmp_path / "a.mp4")


@given(st.tuples(*[st.integers(1, 40)] * 4), st.sampled_from([torch.uint8, torch.float32]))
def test_fitting_gives_the_size_and_adds_no_border(sides, dtype):
    fitted = fit(torch.ones(2, *sides[:2], 3, dtype=dtype), sides[2:])
    torch.testing.assert_close(fitted, torch.ones(2, sides[3], sides[2], 3, dtype=dtype))


def test_fitting_crops_the_centre():
    frames = torch.zeros(1, 20, 60, 3, dtype=torch.uint8)
    frames[:, :, 20:40] = 200
    assert (fit(frames, (10, 10)) == 200).all()


def test_an_image_is_turned_by_its_exif(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(CORNER).save(tmp_path / "a.jpg", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.jpg") > 128, np.rot90(CORNER, -1) > 128)


@pytest.mark.parametrize(
    ("mode", "stored", "options", "shown"),
    [
        ("RGBA", (255, 0, 0, 128), {}, [255, 127, 127]),
        ("LA", (0, 0), {}, [255, 255, 255]),
        ("P", (9, 9, 9), {"transparency": 0}, [255, 255, 255]),
        ("I;16", 100 * 257, {}, [100, 100, 100]),
    ],
)
def test_alpha_and_sixteen_bits_look_as_in_a_viewer(tmp_path, mode, stored, options, shown):
    Image.new(mode, (5, 7), stored).save(tmp_path / "图 a.png", **options)
    assert read_image(tmp_path / "图 a.png", (4, 2)).tolist() == [[shown] * 4] * 2
