"""What a node shows while it runs: notes, progress, the grid and the video so far."""

import base64
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from io import BytesIO
from typing import Any

import latent_preview
import torch
from comfy import model_management
from comfy.utils import ProgressBar
from comfy_execution.utils import get_executing_context
from PIL import Image
from server import PromptServer
from torch import Tensor

from ..hiar_core.geometry import TIME_STRIDE
from ..hiar_core.placement import Placement
from ..hiar_core.progress import Progress
from ..hiar_core.run import Cell
from ..hiar_core.workload import Workload
from .latents import WAN_FORMAT

log = logging.getLogger(__name__)

EVENT = "hiar.live"
PAUSE_SECONDS = 0.2
CATCH_UP_SECONDS = 30.0
TIME_SHARE = 0.015
"""Of the run's time, the most that pictures may take. A newer draft replaces one that waits."""
MOST_WAITING = 128
PICTURES_A_MESSAGE = 32
PICTURE_SIDE = 416


def shown(lines: Iterable[str], **more: Any) -> dict[str, Any]:
    """A node's `ui` output, which the frontend sets as plain text."""
    return {"hiar": [{"notes": list(lines), **more}]}


class Live:
    """A context manager. Only the client that queued the job is told, and no failure here ever
    reaches the run. With `drafts` off, the pictures are the frames given to `on_frames`."""

    def __init__(self, enabled: bool, drafts: bool = True) -> None:
        self._server, self._node = PromptServer.instance, get_executing_context().node_id
        self._client = self._server.client_id
        self._enabled, self._drafts = enabled and self._client is not None, drafts
        self._notes: list[str] = []
        self._progress, self._bar = Progress(), ProgressBar(1, self._node)
        self._still: Any = None
        self._draw: Callable[[Tensor], Tensor] = _colours
        self._lock, self._over = threading.Lock(), False
        self._cells: list[tuple[int, int, int]] = []
        self._waiting: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self._pictures: list[dict[str, Any]] = []
        self._drawing, self._began, self._spent = threading.Lock(), time.perf_counter(), 0.0
        self._pieces = 0
        self._final_only = False
        self._state: dict[str, Any] = {"node": self._node, "run": time.time()}
        self._sent = 0.0
        for _, _, _, extra, *_ in self._server.prompt_queue.get_current_queue_volatile()[0]:
            workflow = (extra.get("extra_pnginfo") or {}).get("workflow")
            self._state["workflow"] = workflow.get("id") if isinstance(workflow, dict) else None

    def __enter__(self) -> "Live":
        self.show()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        cancelled = kind is model_management.InterruptProcessingException
        self.show(ended="cancelled" if cancelled else "failed" if kind else "finished")
        self._over = True

    def show(self, **fields: Any) -> None:
        self._state = self._state | fields
        self._send()

    def _send(self, **news: Any) -> None:
        """Each message repeats the state, so that a page that was reloaded catches up."""
        self._sent = time.monotonic()
        if self._client is not None:  # to None, the server would tell every client
            speed = str(self._progress) if self._progress.done else ""
            self._server.send_sync(EVENT, {**self._state, **news, "speed": speed}, self._client)

    def note(self, text: str) -> None:
        if text not in self._notes:
            log.info("HiAR: %s", text)
            self._notes.append(text)
            self.show(notes=list(self._notes))

    def summary(self) -> dict[str, Any]:
        return shown(self._notes)

    def begin(
        self,
        work: Workload,
        placement: Placement,
        devices: Sequence[torch.device],
        draft: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._progress, self._draw = Progress(), draft or _colours
        if not self._enabled:
            self._still = _safely(latent_preview.get_previewer, devices[0], WAN_FORMAT)
            return
        grid = {"blocks": work.blocks, "steps": work.config.steps}
        names = {share.slot: str(share.device) for share in placement.shares}
        self._final_only = placement.shares[0].plan.order == "block_first"
        self.show(grid=grid | {"devices": names, "inOrder": self._final_only})
        threading.Thread(
            target=_safely, args=[self._publish], name="hiar live", daemon=True
        ).start()

    def on_step(self, cell: Cell) -> None:
        """Called from each device's thread; this is where a cancel is noticed."""
        model_management.throw_exception_if_processing_interrupted()
        self._progress.update(cell)
        if self._enabled:
            with self._lock:
                self._cells.append((cell.block, cell.step, cell.slot))
                if self._progress.done == 1:
                    self._pieces = cell.block  # so that frames are numbered as their blocks are
            final = cell.step == cell.steps - 1
            if self._drafts and (final or not self._final_only):
                length = cell.estimate.shape[2] * TIME_STRIDE
                facts = {"length": length, "step": cell.step, "final": final}
                self._offer(cell.block, cell.estimate[:1].cpu(), facts)
        elif time.monotonic() - self._sent > 1:
            self._send()
        if self._progress.total:
            still = self._still and _safely(
                self._still.decode_latent_to_preview_image, "JPEG", cell.estimate
            )
            self._bar.update_absolute(self._progress.done, self._progress.total, still)

    def on_frames(self, frames: Tensor) -> None:
        """The next finished frames, uint8 [n, H, W, 3]."""
        if self._enabled:
            self._offer(self._pieces, frames, {"length": len(frames), "final": True})
            self._pieces += 1

    def _offer(self, index: int, values: Tensor, facts: dict[str, Any]) -> None:
        with self._lock:
            self._waiting[index] = values, facts
            if len(self._waiting) > (MOST_WAITING if self._drafts else 8):
                del self._waiting[next(iter(self._waiting))]
        # Drawn here, because torch in a second thread would slow a run on the CPU by a third.
        _safely(self._draw_while, self._in_budget)

    def _in_budget(self) -> bool:
        return self._spent <= TIME_SHARE * (time.perf_counter() - self._began)

    def _draw_while(self, allowed: Callable[[], bool]) -> None:
        with self._drawing:
            while self._waiting and len(self._pictures) < PICTURES_A_MESSAGE and allowed():
                began = time.perf_counter()
                self._pictures.append(self._picture())
                self._spent += time.perf_counter() - began

    def _publish(self) -> None:
        """Pictures that a quick run had no time for follow if the server is soon idle."""
        patience = CATCH_UP_SECONDS
        while patience > 0:
            time.sleep(PAUSE_SECONDS)
            if over := self._over:
                self._draw_while(lambda: not self._server.prompt_queue.get_tasks_remaining())
                patience -= PAUSE_SECONDS
            with self._drawing, self._lock:
                cells, self._cells, pictures, self._pictures = self._cells, [], self._pictures, []
            if cells or pictures:
                self._send(cells=cells, pictures=pictures)
            if over and not self._waiting:
                return

    def _picture(self) -> dict[str, Any]:
        """The piece that has waited longest, as one JPEG with its frames stacked."""
        with self._lock:
            index = next(iter(self._waiting))
            values, facts = self._waiting.pop(index)
        with torch.inference_mode():
            frames = self._draw(values) if self._drafts else values
            stride = -(-max(frames.shape[1:3]) // PICTURE_SIDE)
            strip = frames[:, ::stride, ::stride].flatten(0, 1).contiguous()
        file = BytesIO()
        Image.fromarray(strip.numpy()).save(file, "JPEG", quality=90, subsampling=0)
        jpeg = base64.b64encode(file.getvalue()).decode()
        return {"index": index, "count": len(frames), "jpeg": jpeg, **facts}


def _colours(latents: Tensor) -> Tensor:
    """The host's linear guess at the colours of Wan latents: uint8 [F, h, w, 3]."""
    factors = latents.new_tensor(WAN_FORMAT.latent_rgb_factors)
    rgb = latents[0].movedim(0, -1) @ factors + latents.new_tensor(
        WAN_FORMAT.latent_rgb_factors_bias
    )
    return (127.5 * (rgb + 1)).clamp(0, 255).to(torch.uint8)


def _safely(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        log.exception("The preview failed, and the run goes on without it")
        return None
