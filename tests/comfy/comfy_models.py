"""Small seeded files under the names of the big ones, and the first nodes of a graph over them."""

import torch
from comfy_host import Graph
from PIL import Image
from reference import seeded
from safetensors.torch import save_file
from seeded_parts import tiny_file, umt5_file, vae_file

from hiar_core.checkpoints import PRESETS, Card, save_lora, save_model
from hiar_core.demo.world import COLOURS, Scene
from hiar_core.video import VideoWriter
from hiar_core.wan.transformer import Architecture

SIZE = {"dim": 128, "ffn_dim": 128, "layers": 2}
TEXT_ENCODER = "umt5_xxl_fp8_e4m3fn_scaled.safetensors"
BALL = Scene(COLOURS["green"], radius=8, shade=0.5, position=(18, 44), velocity=(1.2, -0.9))


def lora(path, dim=SIZE["dim"], salt=0):
    factors = {
        f"blocks.{layer}.self_attn.v": (
            seeded.normal("down", (4, dim), salt) / 4,
            seeded.normal("up", (dim, 4), salt + layer) / 4,
        )
        for layer in range(SIZE["layers"])
    }
    save_lora(path, factors, 4, Card("lora"))


def install(base):
    models, inputs = base / "models", base / "input"
    folder, weights = models / "diffusion_models", seeded.weights(**SIZE)
    folder.mkdir(parents=True)
    official = {f"model.{name}": weight for name, weight in weights.items()}
    stale = {name: weight * 0 for name, weight in official.items()}
    torch.save({"generator": stale, "generator_ema": official}, folder / "hiar.pt")
    for name in ("self_forcing_dmd.pt", "rolling_forcing_dmd.pt", "my finetune 微调.pt"):
        torch.save({"generator_ema": official}, folder / name)
    save_model(
        folder / "converted.safetensors", weights, Architecture(**SIZE), PRESETS["self-forcing"]
    )
    save_file(weights, folder / "plain.safetensors")
    wide = torch.zeros(SIZE["dim"], 36, 1, 2, 2)
    save_file(weights | {"patch_embedding.weight": wide}, folder / "i2v.safetensors")
    broken = weights["head.head.bias"] * torch.nan
    save_file(weights | {"head.head.bias": broken}, folder / "nan.safetensors")
    (folder / "truncated.pt").write_bytes((folder / "hiar.pt").read_bytes()[:100_000])
    lora(folder / "misplaced_lora.safetensors")
    for salt in range(2):
        lora(models / "loras" / f"style{salt}.safetensors", salt=salt)
    lora(models / "loras" / "wide.safetensors", dim=256)
    peft = {"base_model.model.blocks.0.self_attn.v.lora_A.weight": seeded.normal("a", (4, 128))}
    peft["base_model.model.blocks.0.self_attn.v.lora_B.weight"] = seeded.normal("b", (128, 4)) / 8
    save_file(peft, models / "loras" / "peft.safetensors")
    vae_file(models / "vae", dim=8)
    tiny_file(models / "vae_approx")
    small = umt5_file(models / "text_encoders", width=4096, layers=1, fp8=False)
    small.rename(small.with_name(TEXT_ENCODER))

    inputs.mkdir()
    (base / "output").mkdir()
    frames = BALL.render(45)
    Image.fromarray(frames[0].numpy()).resize((192, 192)).save(inputs / "example.png")
    with VideoWriter(inputs / "example.mp4", 64, 64) as writer:
        writer.write(frames)


def wan_graph(name="hiar.pt", **loader):
    """A graph, and the inputs of a sampler for a short small video in it."""
    graph = Graph()
    model = graph.add("HiARModelLoader", model_name=name, **loader)
    positive = graph.add("ProbeText", width=4096, tokens=7, seed=0)
    return graph, {"model": model, "positive": positive, "width": 32, "height": 32, "seconds": 2}


def wan_vae(graph):
    return graph.add("VAELoader", vae_name="wan_2.1_vae.safetensors")


def demo_graph(prompt="a red ball"):
    """A graph, its sampler's inputs, its CLIP and its VAE."""
    graph = Graph()
    model = graph.add("HiARDemoLoader")
    clip, vae = [model[0], 1], [model[0], 2]
    positive = graph.add("CLIPTextEncode", clip=clip, text=prompt)
    return graph, {"model": model, "positive": positive}, clip, vae
