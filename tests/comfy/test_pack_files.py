"""What ships beside the nodes: workflows, thumbnails and help pages."""

import json

import pytest
from comfy_browser import WORKFLOWS
from comfy_host import ROOT
from comfy_stand_in import RECORDING
from PIL import Image

DEFINITIONS = json.loads(RECORDING.read_text(encoding="utf-8"))
FILE_LOADERS = ("HiARModelLoader", "CLIPLoader", "VAELoader")


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_workflow_has_a_thumbnail_a_note_and_a_link_for_each_model(path):
    assert Image.open(path.with_suffix(".jpg")).format == "JPEG"
    nodes = json.loads(path.read_text(encoding="utf-8"))["nodes"]
    notes = "".join(n["widgets_values"][0] for n in nodes if n["type"] == "MarkdownNote")
    assert notes
    for node in (node for node in nodes if node["type"] in FILE_LOADERS):
        (model,) = node["properties"]["models"]
        assert model["url"].endswith("/" + node["widgets_values"][0])
        assert f"[{model['name']}]({model['url']})" in notes and model["directory"] in notes


@pytest.mark.parametrize("name", [name for name in DEFINITIONS if name.startswith("HiAR")])
def test_a_node_has_a_help_page_and_a_tooltip_for_each_input(name):
    page = (ROOT / "js" / "docs" / f"{name}.md").read_text(encoding="utf-8")
    for fields in (DEFINITIONS[name]["input"].get(part, {}) for part in ("required", "optional")):
        for field, (_, options) in fields.items():
            assert f"`{field}`" in page and options["tooltip"]
