import pytest
from comfy_browser import find_chromium, launched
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


@pytest.fixture(scope="module")
def browser():
    """For one module only, because Playwright keeps an event loop running in this thread."""
    if not find_chromium():
        pytest.skip("NOT RUN IN A BROWSER: install Chromium")
    with launched() as running:
        yield running
