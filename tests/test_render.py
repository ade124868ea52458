import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seeded_models import small_model, small_text
from seeded_parts import seeded_tiny, seeded_vae

from hiar_core import SamplerConfig, Timeline, sample
from hiar_core.base.geometry import WAN21
from hiar_core.flow import seeded_noise
from hiar_core.render import encode_ending, stream_frames

MODEL, TEXT, VAE = small_model(layers=1), small_text(), seeded_vae()
CLEAN = SamplerConfig(context="clean", window_frames=9)


def rendered(text=TEXT, **options):
    return torch.cat(
        list(stream_frames(MODEL, text, VAE, size=(16, 16), config=CLEAN, **options)), 1
    )


@pytest.mark.parametrize(("skip", "frames"), [(0, 1), (0, 32), (9, 1), (21, 14)])
def test_exactly_the_frames_asked_for_come_out(skip, frames):
    whole = VAE.decoding()(sample(MODEL, TEXT, shape=(12, 2, 2), config=CLEAN))
    ours = rendered(skip=skip, frames=frames)
    assert ours.shape[1] == frames
    assert (ours.int() - whole[:, skip : skip + frames]).abs().max() <= 1


class Recording:
    """A codec whose latents are the numbers of the frames that they end on."""

    latent_format = WAN21

    def encoding(self):
        return lambda frames: frames[:, -1].view(1, 1, 1, 1, 1)


@given(st.integers(1, 200), st.integers(1, 4))
def test_a_continuation_s_prefix_ends_on_the_last_frame_and_skips_none(count, block):
    frames = (torch.tensor([[[n]]]) for n in range(count))
    config = SamplerConfig(block_frames=block)
    ends = encode_ending(Recording(), frames, config).flatten().tolist()
    assert ends == list(range(count - WAN21.video_frames(len(ends)), count, 4))
    assert len(ends) < block or len(ends) % block == 0
    assert len(ends) <= config.window_frames - block


def test_overlap_restarts_each_window_from_a_re_encoded_frame():
    first = sample(MODEL, TEXT, shape=(9, 2, 2), config=CLEAN)
    pixels = VAE.decoding()(first)
    prefix = torch.cat([VAE.encoding()(pixels[:, 24:25]), first[:, :, 7:]], 2)

    def noise(block, step, shape):
        return seeded_noise(0)(block + 2, step, shape)

    second = sample(MODEL, TEXT, shape=(9, 2, 2), config=CLEAN, prefix=prefix, noise=noise)
    expected = torch.cat([pixels[:, :24], VAE.decoding()(second)], 1)
    assert torch.equal(rendered(frames=57, overlap=3), expected)
    endless = stream_frames(MODEL, TEXT, VAE, size=(16, 16), config=CLEAN, frames=None, overlap=3)
    assert torch.equal(torch.cat(list(itertools.islice(endless, 2)), 1), expected[:, :48])


def test_under_overlap_times_and_progress_count_from_the_start_of_the_video():
    events = []
    plain = rendered(frames=81, overlap=3)
    changed = rendered(
        Timeline(TEXT).at(2.5, small_text(1)), frames=81, overlap=3, on_step=events.append
    )
    assert next(f for f in range(81) if not torch.equal(plain[:, f], changed[:, f])) == 45
    assert [(event.block, event.blocks) for event in events[::4]] == [(n, 7) for n in range(7)]


def test_overlap_refuses_a_decoder_that_cannot_encode():
    with pytest.raises(ValueError, match="full VAE"):
        stream_frames(MODEL, TEXT, seeded_tiny(), size=(16, 16), config=CLEAN, frames=9, overlap=3)
