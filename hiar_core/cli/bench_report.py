"""`hiar bench` at work."""

import json
import logging
from dataclasses import replace
from typing import Any

import torch

from ..bench import pipelined
from ..bench.counting import count_layer
from ..bench.single import time_variants
from ..bench.subjects import Waiting, seeded_decoder, seeded_transformer
from ..checkpoints import load_model
from ..config import SamplerConfig, check_count
from ..devices import default_dtype, device_name, matmul_rate
from ..geometry import latent_size, parse_size
from ..parts import load_codec
from ..wan.transformer import Architecture, WanTransformer
from ..workload import Workload
from .bench import Options
from .crew import Crew, assemble

log = logging.getLogger(__name__)

COLUMNS = {
    "pass_ms": ("pass ms", ".1f"),
    "block_ms": ("block ms", ".0f"),
    "decode_ms": ("decode ms", ".0f"),
    "fps": ("fps", ".2f"),
    "first_frames_s": ("first s", ".2f"),
    "peak_gb": ("peak GB", ".2f"),
    "planned_gb": ("plan GB", ".2f"),
    "tflops": ("TFLOP/s", ".3g"),
    "latent_error": ("error", ".1e"),
    "psnr_db": ("PSNR dB", ".1f"),
}


def report(options: Options) -> None:
    with assemble(options.devices, "gloo") as crew:
        device = crew.devices[0]
        size = parse_size(options.size or ("128x80" if device.type == "cpu" else "832x480"))
        model = _model(options, device)
        config = SamplerConfig()
        shape = (options.blocks * config.block_frames, *latent_size(*size))
        work = Workload(
            architecture=model.architecture, dtype=model.dtype, config=config, shape=shape
        )
        result = {
            "version": 1,
            "device": device_name(device),
            "torch": torch.__version__,
            "dtype": str(model.dtype).removeprefix("torch."),
            "size": list(size),
            "layers": model.architecture.layers,
            "matmul_tflops": matmul_rate(device, model.dtype) / 1e12,
        }
        if len(crew.ranks or crew.devices) > 1:
            result["pipeline"] = _pipeline(options, crew, model, work)
        else:
            result |= _single(options, model, work)
        if crew.leads:
            print(json.dumps(result, indent=1) if options.json else _table(result))
            if options.output:
                options.output.write_text(json.dumps(result, indent=1), encoding="utf-8")


def _model(options: Options, device: torch.device) -> WanTransformer:
    dtype = getattr(torch, options.dtype) if options.dtype else default_dtype(device)
    if options.wait is not None:
        return Waiting(options.wait / SamplerConfig.block_frames).to(device)
    if options.trained:
        return load_model(options.trained[0], device, dtype)
    layers = (4 if device.type == "cpu" else 30) if options.layers is None else options.layers
    check_count("--layers", layers, 1)
    return seeded_transformer(Architecture(layers=layers), device, dtype)


def _single(options: Options, model: WanTransformer, work: Workload) -> dict[str, Any]:
    if options.wait is not None:
        raise ValueError("--wait times a pipeline: name several --devices")
    where = (model.device, model.dtype)
    if options.trained:
        decoders = tuple(load_codec(name, *where) for name in options.trained[1:])
    else:
        decoders = (seeded_decoder(False, *where), seeded_decoder(True, *where))
    rows = []
    for row in time_variants(model, decoders, work, options.compile, bool(options.trained)):
        log.info("%s: %.2f fps", row["variant"], row["fps"])
        rows.append(row)
    full = count_layer(replace(work, shape=(None, *latent_size(832, 480)), dtype=torch.bfloat16))
    counts = {"scalar_reads": full.scalar_reads, "glue_gb": full.glue_bytes / 1e9}
    return {"variants": rows, "eager_layer_at_832x480": counts}


def _pipeline(
    options: Options, crew: Crew, model: WanTransformer, work: Workload
) -> dict[str, Any]:
    compile = options.compile and model.device.type != "cpu"

    def run(crew: Crew, work: Workload) -> list[pipelined.Span]:
        placement = crew.place(work, 0, "auto", None)  # which also lines the ranks up
        spans = pipelined.record(model, work, placement, compile=compile, ranks=crew.ranks)
        return [span for part in crew.gathered(spans) for span in part]

    run(crew, replace(work, shape=(2 * work.config.block_frames, *work.shape[1:])))  # warms up
    alone = run(Crew(crew.devices[:1]), work) if crew.leads else []
    together = run(crew, work)
    return pipelined.summary(work, alone, together) if crew.leads else {}


def _table(result: dict[str, Any]) -> str:
    lines = [
        "{device}, torch {torch}, {dtype}, {size[0]}x{size[1]}, {layers} layers; "
        "a large matmul runs at {matmul_tflops:.3g} TFLOP/s".format(**result)
    ]
    if pipeline := result.get("pipeline"):
        speed = (
            "{blocks} blocks, before decoding: {fps:.2f} fps against {one_device_fps:.2f} on one "
            "device, which is {speedup:.2f}x of an ideal {ideal_speedup:.2f}x"
        )
        return "\n".join([*lines, speed.format(**pipeline), pipelined.chart(pipeline)])
    lines.append(" " * 28 + "".join(f"{title:>10}" for title, _ in COLUMNS.values()))
    for row in result["variants"]:
        cells = (
            "-" if row[key] is None else format(row[key], f) for key, (_, f) in COLUMNS.items()
        )
        lines.append(f"{row['variant']:<28}" + "".join(f"{cell:>10}" for cell in cells))
    counts = (
        "An eager layer at 832x480: {scalar_reads} scalar reads, "
        "{glue_gb:.2f} GB moved outside matmuls and attention."
    )
    return "\n".join([*lines, counts.format(**result["eager_layer_at_832x480"])])
