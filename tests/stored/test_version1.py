"""What the first release wrote opens whole, also once settings have been added."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import hiar_core
from hiar_core import Event, SamplerConfig, plan, read_request
from hiar_core.checkpoints import Card, read_checkpoint
from hiar_core.cli import main
from hiar_core.metrics import measure
from hiar_core.train.__main__ import main as train
from hiar_core.train.store import Store
from hiar_core.video import read_frames, read_settings

FROZEN = Path(__file__).parent / "version1"
LIST = (
    "generate --prompts prompts.txt --model demo --dtype float32 --seconds 1.5 --seed 3 "
    "--timeline story.txt --no-refresh -o videos"
)
FIRST = "videos/0001-a-red-ball.mp4"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "copy"))


def is_unchanged(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return files and all(path.read_bytes() == (FROZEN / path).read_bytes() for path in files)


def header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["hiar"])


def test_a_model_keeps_its_card():
    settings = SamplerConfig(window_frames=9, sink_frames=1)
    card = Card("small", settings, "demo", "demo", (32, 16), licence="MIT")
    assert read_checkpoint("model.safetensors").card == card


def test_a_lora_finds_its_base_and_brings_its_settings():
    checkpoint, name = read_checkpoint("lora.safetensors"), "blocks.0.ffn.0"
    lora, base = load_file("lora.safetensors"), load_file("model.safetensors")
    up, down = (lora[f"diffusion_model.{name}.lora_{part}.weight"] for part in ("up", "down"))
    change = checkpoint.tensors[f"{name}.weight"] - base[f"{name}.weight"]
    assert up.any() and torch.allclose(change, up @ down, atol=1e-6)
    assert (checkpoint.card.settings.steps, checkpoint.card.settings.block_frames) == (2, 2)


def test_a_command_line_record_reads_as_stored_and_makes_its_video_again():
    assert read_settings(FIRST)["timeline"] == [[0.5, "a green ball"]]
    request = read_request(FIRST)
    assert (request.prompt, request.seed, request.seconds) == ("a red ball", 3, 1.5)
    assert request.events == (Event(0.5, "a green ball", "append", refresh=False),)
    plan(request).write("again.mp4")
    old, new = (torch.stack(list(read_frames(path))).float() for path in (FIRST, "again.mp4"))
    assert (old - new).abs().mean() < 1  # another processor or encoder rounds differently


def test_a_record_from_the_nodes_reads_as_stored_and_says_what_it_lacks():
    settings = read_settings("nodes.mp4")
    assert (settings["seed"], settings["size"], settings["fast"]) == (5, [64, 64], False)
    assert SamplerConfig(**settings["sampler"]) == read_checkpoint("demo").card.settings
    with pytest.raises(ValueError, match="lacks its prompt"):
        read_request("nodes.mp4")


def test_a_finished_prompt_list_is_skipped_and_other_settings_are_still_told_apart(capsys):
    assert main(LIST.split()) == 0
    assert main([*LIST.split(), "--replace"]) == 1
    assert "other settings (timeline)" in capsys.readouterr().err
    assert is_unchanged("videos")


def test_a_training_run_resumes_to_the_weights_that_its_release_reached():
    assert train(["finetune", "recipe.yaml", "--out", "run", "--steps", "2"]) == 0
    ours, theirs = load_file("run/model.safetensors"), load_file("lora.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(torch.allclose(ours[key], theirs[key], atol=1e-3) for key in ours)  # a step is 1e-2


@pytest.mark.parametrize(("command", "folder"), [("encode", "clips"), ("trajectories",) * 2])
def test_prepared_data_counts_as_finished_and_gives_its_rows(command, folder):
    assert train([command, "recipe.yaml", "--out", folder]) == 0
    row = Store(Path(folder))[0]
    assert (row.prompt, row.latents.shape[-4:]) == ("a red ball", (16, 4, 2, 2))
    assert is_unchanged(folder)


def test_a_drift_report_is_what_its_video_measures_today():
    (stored,) = json.loads(Path("drift.json").read_text())
    report = measure(stored.pop("video")).as_dict()
    assert report.keys() == stored.keys()
    for key in ("version", "drift", "motion", "seconds", "components"):
        assert report[key] == pytest.approx(stored[key], rel=0.02)


def test_a_saved_workflow_names_only_nodes_and_inputs_that_exist_in_the_same_order():
    definitions = json.loads((FROZEN.parents[1] / "comfy" / "object_info.json").read_bytes())
    nodes = [
        n for n in json.loads(Path("workflow.json").read_bytes())["nodes"] if "HiAR" in n["type"]
    ]
    assert nodes
    for node in nodes:
        parts = definitions[node["type"]]["input"]
        fields = parts["required"] | parts.get("optional", {})
        assert all(fields[each["name"]][0] == each["type"] for each in node["inputs"])
        widgets = []
        for kind, options in fields.values():
            if kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"):
                widgets.append((kind, options))
            if options.get("control_after_generate"):
                widgets.append(("STRING", {}))
        saved = node.get("widgets_values") or []
        assert len(saved) <= len(widgets)
        for value, (kind, options) in zip(saved, widgets, strict=False):
            types = {"INT": int, "FLOAT": int | float, "BOOLEAN": bool}.get(kind, str)
            assert isinstance(value, types) and value in options.get("options", [value])


@pytest.mark.slow
def test_a_release_that_adds_defaulted_settings_strands_nothing(tmp_path):
    package = shutil.copytree(Path(hiar_core.__file__).parent, tmp_path / "later" / "hiar_core")
    for file, before in [
        ("config.py", "    bidirectional: bool ="),
        ("checkpoints/card.py", "    base: str | None ="),
        ("train/config.py", "    seed: int ="),
        ("train/groups.py", "    guidance: float ="),
    ]:
        source = (package / file).read_text(encoding="utf-8")
        assert before in source
        later = source.replace(before, f"    novelty: int = 7\n{before}", 1)
        (package / file).write_text(later, encoding="utf-8")
    script = f"""if True:
        from hiar_core import SamplerConfig
        from hiar_core.cli import main
        from hiar_core.train.__main__ import main as train
        assert SamplerConfig().novelty == 7
        assert not main({LIST!r}.split())
        assert not main("convert model.safetensors -o later.safetensors".split())
        assert not train("trajectories recipe.yaml --out trajectories".split())
        assert not train("finetune recipe.yaml --out run --steps 2".split())
    """
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert is_unchanged("videos") and is_unchanged("trajectories")
    assert header("later.safetensors") == header("model.safetensors")
    assert Path("run/checkpoints/000002").is_dir()
