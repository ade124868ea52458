import pytest
from comfy_host import find_host, running_host
from comfy_models import install


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    if not find_host():
        pytest.skip("NOT RUN IN A REAL COMFYUI: set COMFYUI_DIR to a checkout")
    base = tmp_path_factory.mktemp("host")
    install(base)
    with running_host(base) as running:
        yield running
