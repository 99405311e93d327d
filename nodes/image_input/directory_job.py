"""Run a workflow on each image of a directory, with one prompt per file.

A list output would keep every image, and every intermediate result, in memory until the last node.
Instead, each prompt queues a copy of itself for the next file. ComfyUI then frees the previous
file's tensors, keeps the models cached, and saves each result before the next file is read.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import comfy.model_management
from aiohttp import web
from aiohttp.typedefs import Handler
from torch import Tensor

from ...tfdsr import TFDSRError
from ..common.prompt_queue import QueueItem, get_final_event, is_in_queue, queue_copy
from ..common.status import log_status
from .files import list_directory, load_first_frame

# These fit or measure on a batch, so they get crops of equal size in a single prompt.
_BATCH_CONSUMER_TYPES = ("TFDSRTrainAPEM", "TFDSRTuner", "TrainLoraNode")
_FILENAME_PREFIX_SLOT = 5  # of Picture's outputs
_MAX_INITIAL_FAILURES = 3
_UUID_PATTERN = re.compile(r"[0-9a-f-]{36}")


@dataclass
class DirectoryJob:
    """The state that a directory's prompts share. `names` is fixed when the job starts."""

    node_id: str
    names: list[str]
    index: int = -1  # of the file in the latest prompt
    done_count: int = 0
    failure_count: int = 0  # prompts that failed after their file was read
    errors: list[str] = field(default_factory=list)  # one for each skipped file
    prompt_id: str = ""  # of the latest prompt
    prompt_ids: set[str] = field(default_factory=set)  # of every prompt so far
    next_prompt_id: str | None = None
    was_interrupted: bool = False

    def load_next_file(self, item: QueueItem) -> Tensor | None:
        """Return the next readable image and queue the next prompt, or None after the last file."""
        self._record_outcome()
        self.prompt_id = item.prompt_id
        self.prompt_ids.add(item.prompt_id)
        self.next_prompt_id = None
        while (index := self.index + 1) < len(self.names):
            comfy.model_management.throw_exception_if_processing_interrupted()
            self.index = index
            try:
                pixels = load_first_frame(self.names[index])
            except TFDSRError as error:
                self.errors.append(str(error))
            else:
                self.next_prompt_id = queue_copy(item)
                return pixels
        if not self.done_count:
            raise TFDSRError(self.format_status("No file could be processed."))
        return None

    def interrupt_if_canceled(self) -> None:
        """Pass a Cancel of the previous prompt on to the running one."""
        event_name, _ = get_final_event(self.prompt_id)
        if self.was_interrupted or event_name == "execution_interrupted":
            done_count = self.done_count + int(event_name == "execution_success")
            summary = f"Canceled: {done_count} of {len(self.names)} files done."
            log_status(self.format_status(summary), self.node_id)
            comfy.model_management.interrupt_current_processing()

    def get_progress(self) -> dict[str, object]:
        """Return the state for API clients, which follow `next_prompt_id` until it is None."""
        return {
            "file_count": len(self.names),
            "done_count": self.done_count,
            "errors": list(self.errors),
            "next_prompt_id": self.next_prompt_id,
        }

    def format_status(self, summary: str) -> str:
        """Return `summary`, followed by the error of each skipped file."""
        if not self.errors:
            return summary
        return "\n".join([f"{summary} Skipped {len(self.errors)}:", *self.errors])

    def _record_outcome(self) -> None:
        """Count the previous prompt's file as done or skipped."""
        if not self.prompt_id:
            return
        event_name, event = get_final_event(self.prompt_id)
        if event_name != "execution_error":
            self.done_count += 1
            return
        self.failure_count += 1
        cause = event["exception_message"].strip().partition("\n")[0]
        self.errors.append(f"{self.names[self.index]} failed in {event['node_type']}: {cause}")
        if self.failure_count == _MAX_INITIAL_FAILURES and not self.done_count:
            summary = f"Stopped, because the first {self.failure_count} files failed."
            raise TFDSRError(self.format_status(f"{summary} Fix the workflow, or remove them."))


_jobs: list[DirectoryJob] = []


def feeds_batch_consumer(item: QueueItem, node_id: str) -> bool:
    """Return whether a training, tuning or analysis node depends on Picture `node_id`.

    The Analyzer also works file by file, so it does not count if results get their sources' names.
    """
    uses_file_names = any(
        [node_id, _FILENAME_PREFIX_SLOT] in node["inputs"].values() for node in item.prompt.values()
    )
    consumer_types = set(_BATCH_CONSUMER_TYPES)
    if not uses_file_names:
        consumer_types.add("TFDSRFrequencyAnalyzer")
    return any(
        node_id in item.find_ancestor_ids(consumer_id)
        for consumer_id, node in item.prompt.items()
        if node["class_type"] in consumer_types
    )


def find_job(item: QueueItem) -> DirectoryJob | None:
    """Return the job that queued `item`, if any."""
    return next((job for job in _jobs if job.next_prompt_id == item.prompt_id), None)


def get_or_create_job(item: QueueItem, node_id: str, directory_name: str) -> DirectoryJob:
    for job in _jobs:
        if job.prompt_id == item.prompt_id:
            job.was_interrupted = True
            raise TFDSRError(
                f"photo is {directory_name!r}, but this workflow already runs on each file of a "
                "directory. Select a directory in only one Picture node."
            )
    if running_job := find_job(item):
        running_job.interrupt_if_canceled()
        comfy.model_management.throw_exception_if_processing_interrupted()
        return running_job
    _jobs[:] = [job for job in _jobs if job.next_prompt_id and is_in_queue(job.next_prompt_id)]
    _jobs.append(DirectoryJob(node_id, list_directory(directory_name)))
    return _jobs[-1]


@web.middleware
async def observe_cancel(request: web.Request, handler: Handler) -> web.StreamResponse:
    """ComfyUI discards a Cancel that arrives in a prompt's last node, or just after the prompt."""
    if _jobs and request.method == "POST" and request.path.endswith(("/interrupt", "/cancel")):
        text = request.path + await request.text()
        named_ids = set(_UUID_PATTERN.findall(text))
        is_untargeted = request.path.endswith("/interrupt") and not named_ids
        for job in _jobs:
            if is_untargeted or not named_ids.isdisjoint(job.prompt_ids):
                job.was_interrupted = True
    return await handler(request)
