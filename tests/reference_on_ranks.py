"""Run by torchrun: samples the reference cases over all ranks and saves the latents."""

import sys

import torch
from reference_cases import CASES, TINY_CASES, case_arguments, tiny_model
from safetensors.torch import save_file

from hiar_core import stream
from hiar_core.memory.workload import Workload
from hiar_core.runtime.world import join_world

model, results = tiny_model(), {}
with join_world(["cpu"]) as world:
    for name in (name for name in TINY_CASES if CASES[name]["context"] != "clean"):
        case = case_arguments(name)
        work = Workload(
            architecture=model.architecture,
            dtype=model.dtype,
            config=case["config"],
            shape=case["shape"],
        )
        placement = world.resources(0, work.dtype).place(work)
        assert len(placement.assignments) == world.size
        if blocks := list(stream(model, **case, placement=placement, ranks=world.pipeline)):
            results[name] = torch.cat(blocks, 2)
if results:
    save_file(results, sys.argv[1])
