"""Run by torchrun: samples the reference cases over all ranks and saves the latents."""

import sys

import torch
from reference_cases import CASES, TINY_CASES, case_arguments, tiny_model
from safetensors.torch import save_file

from hiar_core import stream
from hiar_core.cli.crew import assemble
from hiar_core.workload import Workload

model, results = tiny_model(), {}
with assemble(["cpu"], "gloo") as crew:
    for name in (name for name in TINY_CASES if CASES[name]["context"] != "clean"):
        case = case_arguments(name)
        work = Workload(
            architecture=model.architecture,
            dtype=model.dtype,
            config=case["config"],
            shape=case["shape"],
        )
        placement = crew.place(work, 0, "auto", None)
        assert len(placement.shares) == len(crew.ranks)
        if blocks := list(stream(model, **case, placement=placement, ranks=crew.ranks)):
            results[name] = torch.cat(blocks, 2)
if results:
    save_file(results, sys.argv[1])
