"""The context-noise policy, and the settings in force without one."""

import re
from dataclasses import dataclass, replace
from typing import Any, get_args

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..hiar_core.checkpoints import PRESETS
from ..hiar_core.config import Context, PrefixContext, SamplerConfig, Update
from .live import shown
from .loading import origin_of
from .view import architecture_of

OWN = "checkpoint's own"
MAX_FRAMES = 4096
PolicyType = io.Custom("HIAR_POLICY")


@dataclass(frozen=True)
class Policy:
    config: SamplerConfig
    notes: tuple[str, ...]
    """Which preset is in force, then any warnings."""


def policy_for(
    model: ModelPatcher, policy: Policy | None = None, preset: str = OWN, **changes: Any
) -> Policy:
    """`policy` if there is one; or else the model's own settings, or a preset's, with changes."""
    architecture_of(model)
    origin = origin_of(model)
    if origin.refusal:
        raise ValueError(f"this MODEL can't be sampled: {origin.refusal}.")
    if policy:
        return policy
    if preset == OWN and not origin.card.settings and "context" in changes:
        preset = "hiar"
    card = origin.card if preset == OWN else PRESETS[preset]
    if card.settings is None:
        raise ValueError(
            f"{origin.description}. Tensors can't tell HiAR, Self-Forcing and CausVid apart, and "
            "the wrong settings spoil the video. Choose the preset that it was trained for, in "
            "HiAR Load Model or in a HiAR Context Policy node."
        )
    if changes.get("context", "clean") != "clean":
        changes.setdefault("context_timestep", 0)
    config = replace(card.settings, **changes)
    changed = [name for name in changes if getattr(config, name) != getattr(card.settings, name)]
    listed = "".join(f", {name} {changes[name]}" for name in changed)
    notes = [f"Preset {card.name}{listed}"]
    if card.role == "initialisation":
        notes.append("This is an initialisation for training: expect poor video.")
    if warning := config.warning_against(card.settings):
        notes.append(warning)
    return Policy(config, tuple(notes))


def _choice(name: str, choices: object, tooltip: str, advanced: bool = False) -> io.Input:
    options = [OWN, *get_args(choices)]
    return io.Combo.Input(name, options=options, tooltip=tooltip, advanced=advanced)


def _count(name: str, tooltip: str, most: int = MAX_FRAMES, advanced: bool = False) -> io.Input:
    tooltip += " -1 is the checkpoint's own."
    return io.Int.Input(name, default=-1, min=-1, max=most, tooltip=tooltip, advanced=advanced)


def _levels(text: str) -> tuple[float, ...]:
    """A comma before a space separates; one inside a number of a spaced list is a decimal."""
    words = re.split(r",?\s+|;\s*", text.strip(" ,;[]()\r\n"))
    try:
        numbers = words[0].split(",") if len(words) == 1 else words
        return tuple(float(number.replace(",", ".")) for number in numbers)
    except ValueError:
        raise ValueError(
            f"timesteps must be numbers such as '1000, 937.5, 833.3, 625'; got {text[:60]!r}"
        ) from None


class HiARPolicy(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARPolicy",
            display_name="HiAR Context Policy",
            category="HiAR",
            description="Chooses how noisy the earlier video is when each step looks back at it, "
            "with the schedule and the window. Untouched fields are the checkpoint's own.",
            inputs=[
                io.Model.Input("model", tooltip="Supplies the settings that you leave alone."),
                io.Combo.Input(
                    "preset",
                    options=[OWN, *PRESETS],
                    tooltip="The settings to start from.",
                ),
                _choice(
                    "context",
                    Context,
                    "What a step sees of earlier blocks. matched (HiAR): their output of the same "
                    "step. input: their input to it. estimate: their guess of the clean video. "
                    "clean (Self-Forcing): the finished blocks.",
                ),
                _count(
                    "context_timestep",
                    "With clean context, the noise level (0 to 999) that is put back on it.",
                    most=999,
                ),
                _count("window_frames", "Latent frames (4 a second) that a block attends to."),
                _count("sink_frames", "Latent frames at the start that never leave the window."),
                io.String.Input(
                    "timesteps",
                    default="",
                    advanced=True,
                    tooltip="Each step's noise level, falling from 1000, such as "
                    "1000, 937.5, 833.3, 625. Empty is the checkpoint's own.",
                ),
                _choice("update", Update, "How a step reaches the next level.", advanced=True),
                _count("block_frames", "Latent frames denoised together.", advanced=True),
                _count("clean_blocks", "First blocks made under clean context.", advanced=True),
                _choice(
                    "prefix_context",
                    PrefixContext,
                    "Whether an image or a continued video is seen clean or at each step's level.",
                    advanced=True,
                ),
                io.Float.Input(
                    "guidance",
                    default=-1,
                    min=-1,
                    max=100,
                    step=0.5,
                    optional=True,
                    advanced=True,
                    tooltip="Classifier-free guidance against the sampler's negative, for "
                    "many-step models. 1 is off, and -1 is the checkpoint's own.",
                ),
            ],
            outputs=[PolicyType.Output(display_name="policy")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model: ModelPatcher, preset: str, **fields: Any) -> io.NodeOutput:
        text = fields.pop("timesteps").strip()
        changes = {name: value for name, value in fields.items() if value not in (OWN, -1)}
        if text:
            changes["timesteps"] = _levels(text)
        policy = policy_for(model, None, preset, **changes)
        config = policy.config
        levels = [[t, config.context_level(step)] for step, t in enumerate(config.timesteps)]
        return io.NodeOutput(policy, ui=shown(policy.notes, levels=levels))
