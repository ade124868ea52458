"""What is known of a MODEL or a VAE that ComfyUI has loaded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.devices import Device
from ..checkpoints import read_checkpoint
from ..checkpoints.reading import naming
from ..job.model_info import ModelInfo
from ..job.preview import Draw
from ..job.request import UNNAMED
from ..parts import codec_from_tensors
from ..wan.transformer import Architecture


@dataclass(frozen=True)
class LoadedModel:
    """How a MODEL was loaded. Our loader nodes attach one, which travels with every clone."""

    info: ModelInfo
    name: str = UNNAMED
    loras: tuple[tuple[str, float], ...] = ()
    """The name and the strength of each LoRA."""
    fast: bool = False
    fp8: bool = False
    draft: Draw | None = None
    """Makes drafts of latents that ComfyUI's own guess at the colours does not suit."""

    @classmethod
    def by_another_loader(cls, architecture: Architecture, file: Path | None) -> "LoadedModel":
        """What the MODEL's file shows, if that is known and is in a format that we read."""
        if file:
            with suppress(ValueError):
                return cls(ModelInfo.of(read_checkpoint(file)), file.name)
        return cls(ModelInfo(architecture, name="this MODEL"))

    def with_loras(
        self, added: Sequence[tuple[str, float]] | None, find: Callable[[str], str | None]
    ) -> "LoadedModel":
        """This with the LoRAs that later nodes added, which are None if they cannot be named."""
        paths = filter(None, (find(name) for name, strength in added or () if strength))
        info = replace(self.info, files=(*self.info.files, *map(Path, paths)))
        loras = [(UNNAMED, 1.0)] if added is None else added
        return replace(self, info=info, loras=(*self.loras, *loras))


def named_codec(
    tensors: Mapping[str, Tensor], name: str, device: Device, dtype: torch.dtype
) -> Any:
    """Our streaming VAE on these weights, with their name on any error."""
    with naming(Path(name or "the VAE")):
        return codec_from_tensors(tensors, device, dtype, name=name)
