"""The reference cases as arguments of `sample`."""

import json
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

from reference import seeded
from safetensors.torch import load_file
from seeded_models import seeded_model

from hiar_core import SamplerConfig

FOLDER = Path(__file__).parent / "reference"
CASES = json.loads((FOLDER / "cases.json").read_text())
OUTPUTS = load_file(FOLDER / "outputs.safetensors")
TINY_CASES = [name for name, case in CASES.items() if case["model"] == seeded.TINY]

tiny_model = cache(seeded_model)


def bound(name):
    return 2e-3 if name == "causvid" else 1e-4


def case_arguments(name):
    case = CASES[name]
    size, salt, given = case["latent_size"], case["salt"], case["prefix_frames"]
    settings = {f.name: case[f.name] for f in fields(SamplerConfig) if f.name in case}
    return {
        "text": seeded.text(case["text_tokens"], salt),
        "shape": (case["latent_frames"], *size),
        "config": SamplerConfig(**settings),
        "noise": partial(seeded.noise, salt=salt),
        "prefix": seeded.normal("prefix", (1, 16, given, *size), salt) if given else None,
    }
