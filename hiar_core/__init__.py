"""Long video with causal Wan models.

The public names load on first use, so that `hiar --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoints import load_model as load_model
    from .config import SamplerConfig as SamplerConfig
    from .sampler import sample as sample
    from .sampler import stream as stream
    from .timeline import Timeline as Timeline

_MODULES = {
    "SamplerConfig": ".config",
    "Timeline": ".timeline",
    "load_model": ".checkpoints",
    "sample": ".sampler",
    "stream": ".sampler",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
