"""The one attention function, and the kernels that can stand behind it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .tiled_attention import FEWEST_SCORES, suits_this_cpu, tiled_attention

log = logging.getLogger(__name__)

NO_8BIT = "8-bit attention needs a GPU and SageAttention or FlashAttention 3: using exact."
_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def _tiled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (_sdpa if q.shape[1] * k.shape[1] < FEWEST_SCORES else tiled_attention)(q, k, v)


def _flash2(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(q, k, v)


def _flash3(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn_interface import flash_attn_func

    return flash_attn_func(q, k, v)


def _flash3_fp8(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # FP8 needs no scales here: q and k are normalised, and v is far inside its range of 448.
    return _flash3(*(x.to(torch.float8_e4m3fn) for x in (q, k, v))).to(q.dtype)


def _sage(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from sageattention import sageattn

    # SageAttention 1 centres k in place, which would corrupt the cache.
    return sageattn(q, k.clone(), v, tensor_layout="NHD")


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[[Tensor, Tensor, Tensor], Tensor] = _sdpa
    package: str | None = None
    """The optional package that provides it."""
    backend: SDPBackend | None = None
    """The backend to put first when SDPA runs."""
    lossy: bool = False


SDPA, TILED = Kernel("sdpa"), Kernel("tiled", _tiled)
KERNELS = (  # fastest first
    Kernel("flash3_fp8", _flash3_fp8, package="flash_attn_interface", lossy=True),
    Kernel("sage", _sage, package="sageattention", lossy=True),
    Kernel("flash3", _flash3, package="flash_attn_interface"),
    Kernel("cudnn", backend=SDPBackend.CUDNN_ATTENTION),
    Kernel("flash2", _flash2, package="flash_attn"),
    Kernel("flash", backend=SDPBackend.FLASH_ATTENTION),
    TILED,
    SDPA,
)


def attention(q: Tensor, k: Tensor, v: Tensor, kernel: Kernel = SDPA) -> Tensor:
    """Unmasked attention over [B, tokens, heads, head_dim]; k and v may be views of a cache."""
    return kernel.run(q, k, v) if q.shape[1] else q


class _Priority:
    """Puts a kernel's backend first in SDPA's order for the length of a `with` block.

    That order is process-wide, so passes in flight share one setting: the first in sets it and
    the last out restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes = 0
        self._setting = ExitStack()
        # Newer torch sets a context variable, which only the context that set it may reset.
        self._context = Context()

    @contextmanager
    def __call__(self, kernel: Kernel) -> Iterator[None]:
        if kernel.backend is None:
            yield
            return
        with self._lock:
            if not self._passes:
                order = list(dict.fromkeys([kernel.backend, *_FALLBACKS]))
                setting = sdpa_kernel(order, set_priority=True)
                self._context.run(self._setting.enter_context, setting)
            self._passes += 1
        try:
            yield
        finally:
            with self._lock:
                self._passes -= 1
                if not self._passes:
                    self._context.run(self._setting.close)


prioritised = _Priority()


def _present(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    if kernel is SDPA:
        return True
    if kernel is TILED:
        return device.type == "cpu" and dtype == torch.bfloat16 and suits_this_cpu()
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    if kernel.package:
        return find_spec(kernel.package) is not None
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    if kernel.backend == SDPBackend.CUDNN_ATTENTION:
        # Earlier releases get lengths wrong that are not multiples of 128, as ours are not.
        return (torch.backends.cudnn.version() or 0) >= 91500
    return torch.backends.cuda.is_flash_attention_available()


@cache
def works(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Check a kernel once against float32 SDPA, on a view of a cache with awkward lengths."""
    if kernel is SDPA:
        return True
    drawn = torch.randn(3, 1, 2, 700, head_dim, generator=torch.Generator().manual_seed(0))
    q, k, v = drawn.to(device, dtype).transpose(2, 3)[:, :, :650]
    q = q[:, :330].contiguous()
    expected = _sdpa(q.float(), k.float(), v.float())
    try:
        with prioritised(kernel):
            error = float((kernel.run(q, k, v) - expected).norm() / expected.norm())
    except Exception as failure:  # other people's kernels fail in their own ways
        log.warning("Attention kernel %s failed and is not used: %s", kernel.name, failure)
        return False
    if not error < (0.1 if kernel.lossy else 0.02):
        log.warning("Attention kernel %s is off by %.2g and is not used.", kernel.name, error)
        return False
    return True


def present_kernels(device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    return [kernel for kernel in KERNELS if _present(kernel, device, dtype)]


def choose_kernel(name: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> Kernel:
    """`auto` is the fastest exact kernel that works here; `8bit` lets a lossy one go first."""
    present = present_kernels(device, dtype)
    names = ["auto", "8bit", *(kernel.name for kernel in present)]
    if name not in names:
        raise ValueError(f"attention on {device} must be one of {', '.join(names)}; got {name!r}")
    asked = [k for k in present if k.name == name or (name == "8bit" and k.lossy)]
    if name == "8bit" and not asked:
        log.info(NO_8BIT)
    exact = [kernel for kernel in present if not kernel.lossy]
    return next(kernel for kernel in asked + exact if works(kernel, device, dtype, head_dim))
