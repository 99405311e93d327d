"""Read a prompt from ComfyUI's queue, and queue it again."""

from __future__ import annotations

import copy
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

# Above the prompt's own priority number, and below that of any prompt that was queued after it.
_PRIORITY_INCREMENT = 2**-20


class QueueItem(NamedTuple):
    """An entry of ComfyUI's `PromptQueue`."""

    number: float
    prompt_id: str
    prompt: dict[str, Any]
    extra_data: dict[str, Any]
    output_node_ids: list[str]
    sensitive_data: dict[str, Any] | None = None  # the history omits it

    def find_ancestor_ids(self, node_id: str) -> set[str]:
        """Return the ids of the nodes that `node_id` depends on, directly or not."""
        ancestor_ids: set[str] = set()
        pending_ids = [node_id]
        while pending_ids:
            inputs = self.prompt.get(pending_ids.pop(), {}).get("inputs", {})
            new_ids = {value[0] for value in inputs.values() if is_link(value)} - ancestor_ids
            ancestor_ids |= new_ids
            pending_ids.extend(new_ids)
        return ancestor_ids


def get_running_item() -> QueueItem | None:
    """Return the executing node's queue item. Scripts that call nodes directly have none."""
    context = get_executing_context()
    if context is None or not hasattr(PromptServer, "instance"):
        return None
    return find_started_item(context.prompt_id)


def find_started_item(prompt_id: str) -> QueueItem | None:
    """Return the queue item of a running or finished prompt."""
    # In this order, since a prompt can move from the queue to the history between the two calls.
    items = list(_get_queue().get_current_queue_volatile()[0])
    items += [entry["prompt"] for entry in _get_queue().get_history(prompt_id).values()]
    return next((QueueItem(*item) for item in items if item[1] == prompt_id), None)


def queue_copy(item: QueueItem) -> str:
    """Queue `item` again, to run next, and return the new prompt's id."""
    prompt = copy.deepcopy(item.prompt)
    for node in prompt.values():
        node.pop("is_changed", None)  # a prompt from a saved image has its fingerprints
    new_item = item._replace(
        number=item.number + _PRIORITY_INCREMENT,
        prompt_id=str(uuid.uuid4()),
        prompt=prompt,
        extra_data={**item.extra_data, "create_time": int(time.time() * 1000)},
    )
    _get_queue().put(tuple(new_item))
    return new_item.prompt_id


def is_in_queue(prompt_id: str) -> bool:
    """Return whether the prompt is pending or running."""
    running_items, pending_items = _get_queue().get_current_queue_volatile()
    return any(item[1] == prompt_id for item in (*running_items, *pending_items))


def get_final_event(prompt_id: str) -> tuple[str, Mapping[str, Any]]:
    """Return the name and data of a finished prompt's last event, such as "execution_error"."""
    entry = _get_queue().history.get(prompt_id)
    # The user can clear the history.
    return ("", {}) if entry is None else tuple(entry["status"]["messages"][-1])


def _get_queue() -> Any:
    return PromptServer.instance.prompt_queue  # type: ignore[attr-defined]
