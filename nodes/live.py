"""What a node shows while it runs. Only the page that queued the job is told."""

from collections.abc import Iterable
from typing import Any

from ..hiar_core.job.observer import RunControl
from ..hiar_core.job.preview import Draw, LivePreview, safely
from ..hiar_core.memory.workload import Workload
from ..hiar_core.placement import Placement
from ..hiar_core.runtime.run import StepEvent
from . import host


def shown(lines: Iterable[str], **more: Any) -> dict[str, Any]:
    """A node's `ui` output, which the frontend sets as plain text."""
    return {"hiar": [{"notes": list(lines), **more}]}


class NodePreview(LivePreview):
    """The live preview of one execution, with the host's progress bar and its Cancel button."""

    def __init__(self, pictures: bool, draw: Draw | None) -> None:
        execution = host.Execution()
        super().__init__(
            execution.send, pictures and bool(execution.client), draw, execution.is_idle
        )
        self._bar, self._still = host.ProgressBar(1, execution.node), None

    def __enter__(self) -> "NodePreview":
        self.show()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end("cancelled" if kind is host.Interrupted else "failed" if kind else "finished")

    def on_start(self, work: Workload, placement: Placement, control: RunControl) -> None:
        super().on_start(work, placement, control)
        if not self.pictures:
            self._still = safely(host.still_previewer, placement.assignments[0].device)

    def on_step(self, event: StepEvent) -> None:
        host.check_interrupt()
        super().on_step(event)
        if self.progress.total:
            still = self._still and safely(self._still, event.estimate)
            self._bar.update_absolute(self.progress.done, self.progress.total, still)
