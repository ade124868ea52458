"""The loader nodes."""

from functools import partial
from pathlib import Path

import folder_paths
from comfy import model_management
from comfy_api.latest import io

from ..hiar_core.checkpoints import PRESETS, read_checkpoint
from ..hiar_core.checkpoints.layouts import kind_of
from ..hiar_core.checkpoints.reading import read_tensors
from .codecs import TINY_ADVICE, tiny_decoder_path
from .demo_parts import DemoClip, DemoVAE
from .live import shown
from .loading import Origin, host_model

AUTO, NONE = "auto", "none"
FP8 = "fp8 (lossy)"


class HiARModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARModelLoader",
            display_name="HiAR Load Model",
            category="HiAR",
            description="Loads a causal Wan model, such as hiar.pt, with its sampling settings.",
            search_aliases=["self forcing", "causvid", "causal forcing", "longlive"],
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=folder_paths.get_filename_list("diffusion_models"),
                    tooltip="A .pt or .safetensors file in models/diffusion_models.",
                ),
                io.Combo.Input(
                    "preset",
                    options=[AUTO, *PRESETS],
                    tooltip="Whose sampling settings to use. auto goes by the file's metadata, "
                    "name or hash; choose one for a file that you renamed or fine-tuned.",
                ),
                io.Boolean.Input(
                    "fast_mode",
                    default=False,
                    label_on="on (lossy)",
                    label_off="off",
                    tooltip="Lossy. FP8 layers, 8-bit attention and the TAEHV decoder, each "
                    "where this machine has it.",
                ),
                io.Combo.Input(
                    "weights",
                    options=["default", FP8],
                    optional=True,
                    advanced=True,
                    tooltip="default is bfloat16 where the device has it. fp8 halves the weights' "
                    "memory, and is faster from the RTX 40 series on.",
                ),
                io.Combo.Input(
                    "merge_lora",
                    options=[NONE, *folder_paths.get_filename_list("loras")],
                    optional=True,
                    advanced=True,
                    tooltip="A LoRA to merge at strength 1, for those that the stock LoRA loader "
                    "can't read: LongLive's lora.pt, and PEFT or diffusers names.",
                ),
            ],
            outputs=[io.Model.Output()],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model_name: str,
        preset: str,
        fast_mode: bool,
        weights: str = "default",
        merge_lora: str = NONE,
    ) -> io.NodeOutput:
        path = Path(folder_paths.get_full_path_or_raise("diffusion_models", model_name))
        # The library would go and find a LoRA's base, which may lie outside the host's folders.
        if kind_of(read_tensors(path)[0]) == "LoRA":
            raise ValueError(
                f"{model_name} is a LoRA: move it to models/loras and choose it as merge_lora"
            )
        names = [] if merge_lora == NONE else [merge_lora]
        loras = [Path(folder_paths.get_full_path_or_raise("loras", name)) for name in names]
        read = partial(read_checkpoint, path, None if preset == AUTO else preset, loras)
        origin = Origin.of(read(), fast=fast_mode)
        quick_fp8 = model_management.supports_fp8_compute(model_management.get_torch_device())
        fp8 = weights == FP8 or (fast_mode and quick_fp8)
        lines = [origin.description, f"Licence: {origin.card.licence}"]
        if fp8:
            lines.append("FP8 layers (lossy)")
        elif fast_mode:
            lines.append("Fast mode: this device can't multiply in FP8, so the layers stay exact.")
        if fast_mode and not tiny_decoder_path():
            lines.append(f"Fast mode decodes with the full VAE until you {TINY_ADVICE}.")
        return io.NodeOutput(host_model(read, origin, fp8), ui=shown(lines))


class HiARDemoLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HiARDemoLoader",
            display_name="HiAR Load Demo",
            category="HiAR",
            description="The toy model that ships with the pack: a red, green, blue or yellow "
            "ball at 64x64 pixels. It needs no download and no GPU.",
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        read, vae = partial(read_checkpoint, "demo"), DemoVAE()
        model = host_model(read, Origin.of(read(), draft=vae.draft))
        return io.NodeOutput(model, DemoClip(), vae)
