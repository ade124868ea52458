"""`hiar generate`: its options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import DisallowNone, OmitArgPrefixes, Positional, UseAppendAction, arg

from ..config import Context, Order, PrefixContext, Update
from ..outputs import DEFAULT_CRF

DEFAULT_SECONDS = 20
Precision = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Models:
    """Each is a name, which is downloaded, or a path."""

    model: str = "hiar"
    """The transformer: hiar, self-forcing, causvid, demo (no download), and so on, or a file."""
    preset: str | None = None
    """Whose settings to use, for a file that does not say what it is."""
    vae: str | None = None
    """The VAE. By default the model's own; taehv is quicker and lossy."""
    fast_vae: str = "taehv"
    """The tiny decoder of --fast."""
    text_encoder: str | None = None
    """The umT5 encoder. ComfyUI's files work, fp8-scaled too."""
    lora: UseAppendAction[tuple[str, ...]] = ()
    """A LoRA file. May be given more than once."""
    lora_strength: UseAppendAction[tuple[float, ...]] = ()
    """One for each --lora, in order; 1 if left out."""

    @property
    def loras(self) -> list[tuple[str, float]]:
        strengths = self.lora_strength or [1.0] * len(self.lora)
        if len(strengths) != len(self.lora):
            raise ValueError("give one --lora-strength for each --lora, or none")
        return list(zip(self.lora, strengths, strict=True))


@dataclass(frozen=True)
class Direction:
    """What happens when, and what the video starts from."""

    timeline: Path | None = None
    """A text file of lines such as '0:05 the cat jumps'. Each is added to the prompt in turn."""
    replace: bool = False
    """Let events replace the prompt instead of adding to it."""
    refresh: bool = True
    """Recompute the cached window at each event, so that it shows sooner."""
    interactive: bool = False
    """Take each line typed during the run as an event."""
    image: Path | None = None
    """The first frame, fitted to the size."""
    continue_from: Annotated[Path | None, arg(name="continue")] = None
    """A video to carry on. --seconds and the timeline count from its end."""
    source: Path | None = None
    """A video to remake under the prompt."""
    denoise: float | None = None
    """With --source, the share of the steps to take (default 0.5); fewer keep more of it."""
    overlap: int = 0
    """CausVid's long-video mode: restart every window from this many latent frames (3)."""
    negative: str | None = None
    """The negative prompt of a model with guidance."""

    @property
    def inputs(self) -> dict[str, Path]:
        named = {"image": self.image, "continue": self.continue_from, "source": self.source}
        return {name: path for name, path in named.items() if path}


@dataclass(frozen=True)
class Sampling:
    """Changes to the model's own settings. Frames are latent frames, four to a second."""

    timesteps: tuple[float, ...] | None = None
    """The noise level of each step, falling from 1000."""
    context: Context | None = None
    """What a step sees of earlier blocks."""
    context_timestep: float | None = None
    """With clean context, the level that finished blocks are re-noised to."""
    update: Update | None = None
    """How a step reaches the next level."""
    block_frames: int | None = None
    """Frames denoised together."""
    window_frames: int | None = None
    """Frames that a block attends to."""
    sink_frames: int | None = None
    """Frames at the start that never leave the window."""
    clean_blocks: int | None = None
    """Blocks at the start that are made under clean context."""
    prefix_context: PrefixContext | None = None
    """How an image or a continued video is seen."""
    guidance: float | None = None
    """Classifier-free guidance, for many-step models."""


@dataclass(frozen=True)
class Speed:
    """Where and how it runs. Only what is marked lossy changes the maths."""

    devices: tuple[str, ...] = ()
    """Devices to form a pipeline, such as cuda:0 cuda:1. By default the best one."""
    order: Order = "auto"
    """block_first gives frames early; step_first needs a quarter of the cache."""
    dtype: Precision | None = None
    """By default bfloat16 where the device has it."""
    compile: bool | None = None
    """By default on for a run that is long enough to repay it."""
    fuse: bool = True
    """Commit a block in the same pass as the next one's denoising."""
    offload: bool | None = None
    """Keep the cache in host memory. By default only what does not fit."""
    attention: str = "auto"
    """An attention kernel by name, or 8bit (lossy)."""
    fp8: bool = False
    """FP8 linears (lossy)."""
    fast: bool = False
    """Lossy: TAEHV, and FP8 linears and 8-bit attention where this machine has them."""
    backend: Literal["gloo", "nccl"] = "gloo"
    """How blocks travel between ranks under torchrun."""


@dataclass(frozen=True)
class Options:
    """Make a video from a prompt."""

    prompt: Positional[str] = ""
    """What to show."""
    prompts: Path | None = None
    """A text file with a prompt a line, for a video each. A rerun skips the finished ones."""
    vbench: bool = False
    """With --prompts, make five videos a prompt under VBench's names: PROMPT-0.mp4 and so on."""
    seconds: float | None = None
    """The length, at 16 frames a second (default 20, or that of --source)."""
    endless: bool = False
    """Run until Ctrl-C, which keeps the video so far."""
    size: Annotated[str | None, arg(metavar="WxH")] = None
    """In multiples of 16 pixels. By default the model's, or the shape of an input video."""
    seed: int = 0
    """Prompt i of a list uses seed + i, counting from 0."""
    output: Annotated[Path | None, arg(aliases=["-o"])] = None
    """An .mp4 file, or a folder. By default a new file here, named after the prompt."""
    overwrite: bool = False
    """Replace a video that already exists."""
    crf: int = DEFAULT_CRF
    """H.264 quality, from 1 (best) to 51 (smallest)."""
    models: Models = field(default_factory=Models)
    direction: Direction = field(default_factory=Direction)
    sampling: Sampling = field(default_factory=Sampling)
    speed: Speed = field(default_factory=Speed)

    def __post_init__(self) -> None:
        direction = self.direction
        exclusive: list[dict[str, object]] = [
            {"a prompt": self.prompt.strip(), "--prompts": self.prompts},
            {"--endless": self.endless, "--seconds": self.seconds is not None},
            {"--endless": self.endless, "--prompts": self.prompts},
            {"--endless": self.endless, "--source": direction.source},
            {"--interactive": direction.interactive, "--prompts": self.prompts},
            {"--image": direction.image, "--continue": direction.continue_from},
            {"--source": direction.source, "--continue": direction.continue_from},
            {"--source": direction.source, "--overlap": direction.overlap},
        ]
        for pair in exclusive:
            if all(pair.values()):
                raise ValueError(f"give {' or '.join(pair)}, not both")
        if not (self.prompt.strip() or self.prompts or direction.timeline):
            raise ValueError(
                'give a prompt before the options, as in: hiar generate "a red ball" --model demo'
            )
        if self.vbench and not self.prompts:
            raise ValueError("--vbench needs a list of prompts: give --prompts")
        if direction.denoise is not None and not direction.source:
            raise ValueError("--denoise needs a video to start from: give --source")


def main(options: Annotated[Options, OmitArgPrefixes, DisallowNone, arg(name="")]) -> None:
    """Make a video from a prompt."""
    from .jobs import plan_jobs

    jobs = plan_jobs(options)  # before torch loads, so that a mistake is answered at once
    from .studio import make_videos

    make_videos(options, jobs)
