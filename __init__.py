"""ComfyUI's entry point. It imports nothing until the host calls it, so tools can import it too."""

import logging
from typing import Any

WEB_DIRECTORY = "./js"


async def comfy_entrypoint() -> Any:
    try:
        from .nodes import HiARExtension
    except Exception:
        logging.exception("ComfyUI-HiAR could not load")  # the host would drop the traceback
        raise
    return HiARExtension()
