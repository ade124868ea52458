"""One plan for a list of prompts, with a rerun that makes only the unfinished videos."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..video import count_frames
from .job import Job
from .record import changed_keys
from .request import ListEntry

log = logging.getLogger(__name__)

ENCODED_AT_ONCE = 32  # each call of the text encoder reads all 11 GB of its weights
HEADER_BYTES = 1024  # less than an MP4's boxes and its record take


def list_jobs(
    job: Job, entries: Sequence[ListEntry], skip_finished: bool
) -> Iterator[tuple[Job, Path]]:
    """`job` for each entry of this pipeline's share, with the path to write it to.

    With `skip_finished`, an entry's file is either finished and passed over, or an earlier start
    on the same video that may be replaced. Any other file raises FileExistsError at once.
    """
    mine = [entries[index] for index in job.share]
    if skip_finished and job.decode_device:
        todo = [entry for entry in mine if not _is_finished(_job_for(job, entry), entry.path)]
        if len(todo) < len(mine):
            log.info("Skipping %d finished of %d videos.", len(mine) - len(todo), len(mine))
        mine = todo
    if job.world.size > 1:  # the rank that writes may be alone in seeing the output folder
        mine = job.world.gathered(mine)[job.placement.decoder_index]
    for first in range(0, len(mine), ENCODED_AT_ONCE):
        job, some = job.with_inputs_encoded(), mine[first : first + ENCODED_AT_ONCE]
        requests = job.encode([_job_for(job, entry).request for entry in some])
        for entry, request in zip(some, requests, strict=True):
            yield replace(job, request=request), entry.path


def _job_for(job: Job, entry: ListEntry) -> Job:
    return replace(job, request=replace(job.request, prompt=entry.prompt, seed=entry.seed))


def _is_finished(job: Job, path: Path) -> bool:
    if not path.exists() or path.stat().st_size < HEADER_BYTES:  # or killed before its first frame
        return False
    if changed := changed_keys(path, job.record()):
        what = f"settings ({', '.join(changed[:4])})"
        what = "weights or input files" if changed == ["fingerprint"] else what
        raise FileExistsError(
            f"{path} was made with other {what}: choose another folder, or --overwrite"
        )
    return count_frames(path, job.work.latent_format.fps) == job.frame_count
