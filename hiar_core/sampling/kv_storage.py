"""Where a ring cache's tensors live: on the device, or in host memory with prefetch."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

log = logging.getLogger(__name__)

CHUNK_BYTES = 2**30


def _empty_ring(keys: Tensor, slots: int) -> Tensor:
    """One layer's keys and values, indexed [2, B, slots, S, heads, head_dim].

    In memory each head's keys lie together, which is how attention reads them.
    """
    batch, _, tokens, heads, head_dim = keys.shape
    return keys.new_empty(2, batch, heads, slots, tokens, head_dim).permute(0, 1, 3, 4, 2, 5)


def _host_slots(like: Tensor, count: int) -> list[Tensor]:
    """Contiguous host tensors, packed into powers of two to which torch rounds pinned memory up."""
    slots: list[Tensor] = []
    pinned = like.is_cuda
    while wanted := count - len(slots):
        size = 1 << (min(wanted * like.nbytes, CHUNK_BYTES).bit_length() - 1)
        shape = (max(1, size // like.nbytes), *like.shape)
        try:
            slots.extend(torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=pinned))
        except RuntimeError:  # Windows pins about half of the RAM at most
            if not pinned:
                raise
            log.warning("No more memory can be pinned, so part of the cache will copy slowly.")
            pinned = False
    return slots


class OffloadBuffers:
    """Two device rings and a copy stream, shared by the offloaded caches of one device: while a
    layer attends in one ring, the other is written back and filled for the next layer."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._rings: list[Tensor] = []

    def ring(self, layer: int, keys: Tensor, slots: int) -> Tensor:
        if not self._rings:
            self._rings = [_empty_ring(keys, slots) for _ in range(2)]
            if self._stream:  # so that a cancelled run's copies end before the memory is reused
                for ring in self._rings:
                    ring.record_stream(self._stream)
        return self._rings[layer % 2]

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Copies made inside follow all compute so far and overlap what comes next. That compute
        in turn follows all earlier copies."""
        if self._stream is None:
            yield
            return
        compute = torch.cuda.current_stream(self._stream.device)
        compute.wait_stream(self._stream)
        self._stream.wait_stream(compute)
        with torch.cuda.stream(self._stream):
            yield


class KVStorage:
    """The tensors of one cache: a ring of `slots` latent frames a layer, allocated on first use.

    The rings of the first `host_layers` stay in host memory, and visit the device in `buffers`.
    """

    def __init__(self, slots: int, host_layers: int, buffers: OffloadBuffers) -> None:
        self._slots, self._host_layers, self._buffers = slots, host_layers, buffers
        self._rings: dict[int, Tensor] = {}
        self._host: list[Tensor] = []

    @contextmanager
    def visit(self, layer: int, keys: Tensor, stored: int, written: list[int]) -> Iterator[Tensor]:
        """A layer's ring on the device. A pass visits every layer in order.

        Args:
            keys: [B, F, S, heads, head_dim], for their shape, dtype and device.
            stored: the slots filled before this pass.
            written: the slots that this pass writes.
        """
        if layer >= self._host_layers:
            if layer not in self._rings:
                self._rings[layer] = _empty_ring(keys, self._slots)
            yield self._rings[layer]
            return

        def copy(layer: int, slots: Iterable[int], *, back: bool) -> None:
            # Slots are copied one at a time: each is one piece of pinned memory, which an
            # asynchronous copy needs, and the change of layout takes little room on the device.
            ring = self._buffers.ring(layer, keys, self._slots)
            if not self._host:
                self._host = _host_slots(ring[:, :, 0], self._host_layers * self._slots)
            for slot in slots:
                on_device, on_host = ring[:, :, slot], self._host[layer * self._slots + slot]
                target, source = (on_host, on_device) if back else (on_device, on_host)
                target.copy_(source, non_blocking=keys.is_cuda)

        ring, last = self._buffers.ring(layer, keys, self._slots), self._host_layers - 1
        if layer == 0:
            with self._buffers.copying():
                copy(0, range(stored), back=False)
        with self._buffers.copying():
            if layer > 0:
                copy(layer - 1, written, back=True)
            if layer < last:
                copy(layer + 1, range(stored), back=False)
        yield ring
        if layer == last:
            with self._buffers.copying():
                copy(layer, written, back=True)
