"""The method written out with no ring, no stages and no fusing, to test the real one against."""

import torch

from hiar_core.wan.transformer import full_attention


def moved(keys, offsets):
    """Keys [B, F, S, heads, d], with the channels that follow time turned by each offset."""
    pairs = keys.shape[-1] // 2 - 2 * (keys.shape[-1] // 6)
    rates = torch.zeros(keys.shape[-1] // 2)
    rates[:pairs] = 10000 ** -(torch.arange(pairs) / pairs)
    turns = torch.exp(1j * torch.outer(torch.tensor(offsets), rates))[:, None, None]
    return torch.view_as_real(torch.view_as_complex(keys.unflatten(-1, (-1, 2))) * turns).flatten(
        -2
    )


def plain_sample(model, texts, shape, config, noise, prefix=None, positions=None):
    """`texts` maps a block's index to its prompt. The prefix is whole blocks.

    `positions` maps the frames that a block sees, its own last, to their rotary positions.
    """
    length, *size = shape
    frames, levels = config.block_frames, config.levels
    stores = [{} for _ in range(config.steps)]  # (layer, frame) to (k, v, position), for each step

    def run(store, block, x, timestep):
        start, end = block * frames, (block + 1) * frames
        recent = config.window_frames - config.sink_frames
        seen = [f for f in range(end) if f < config.sink_frames or f >= end - recent]
        at = dict(zip(seen, positions(seen) if positions else seen, strict=True))

        def attend(layer, q, k, v):
            for f in range(frames):
                store[layer, start + f] = k[:, f], v[:, f], at[start + f]
            k, v = (torch.stack([store[layer, f][i] for f in seen], 1) for i in (0, 1))
            k = moved(k, [at[f] - store[layer, f][2] for f in seen])
            return full_attention(layer, q, k, v)

        return model(x, torch.full((1, frames), timestep), texts(block), attend, start=at[start])

    def noised(x0, block, step, timestep):
        return (1 - timestep / 1000) * x0 + timestep / 1000 * noise(block, step, x0.shape)

    given = [] if prefix is None else prefix.split(frames, 2)
    video = []
    for block in range(-(-length // frames)):
        early = block < len(given) + config.clean_blocks
        x = noise(block, 0, (len(texts(0)), model.architecture.channels, frames, *size))
        for step, store in enumerate(stores if block >= len(given) else []):
            now, after = levels[step : step + 2]
            velocity = run(store, block, x, now)
            estimate = x - now / 1000 * velocity
            if config.update == "euler":
                x = x + (after - now) / 1000 * velocity
            else:
                x = noised(estimate, block, step + 1, after)
            if config.context == "matched" and not early:
                run(store, block, x, after)
            if config.context == "estimate" and not early:
                run(store, block, estimate, 0.0)
        if block < len(given):
            x = given[block]
        if early or config.context == "clean":
            level = 0.0 if block < len(given) else float(config.context_timestep)
            for store in stores:
                run(store, block, noised(x, block, config.steps, level), level)
        video.append(x)
    return torch.cat(video, 2)[:, :, :length]
