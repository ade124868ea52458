import pytest
from seeded_models import small_model
from seeded_parts import umt5_file, vae_file

from hiar_core import SamplerConfig
from hiar_core.checkpoints import Card, save_model


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Arguments that name a small seeded model, VAE and text encoder."""
    folder, model = tmp_path_factory.mktemp("模型 files"), small_model(text_dim=32, text_len=512)
    card = Card("small", SamplerConfig(window_frames=9), size=(32, 16))
    save_model(folder / "small.safetensors", model.state_dict(), model.architecture, card)
    paths = {
        "--model": folder / "small.safetensors",
        "--vae": vae_file(folder),
        "--text-encoder": umt5_file(folder, layers=1),
    }
    return [str(part) for pair in paths.items() for part in pair] + ["--dtype", "float32"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
