"""The pack's HTTP routes and middlewares."""

from __future__ import annotations

from pathlib import Path

from aiohttp import web
from server import PromptServer

from .common.prompt_queue import find_started_item
from .common.template_order import sort_templates
from .image_input.directory_job import observe_cancel

_PACK_DIRECTORY = Path(__file__).parents[1]


def register_routes() -> None:
    server = getattr(PromptServer, "instance", None)
    if server is None:  # scripts run nodes without a server
        return
    server.app.middlewares.extend([sort_templates, observe_cancel])
    server.routes.get("/tfdsr/prompts/{prompt_id}")(_describe_prompt)
    # The front end truncates the pack's directory name at the first dot, as in "TFDSR-1.0".
    truncated_name, dot, _ = _PACK_DIRECTORY.name.partition(".")
    if dot:
        server.routes.static(f"/extensions/{truncated_name}/docs", _PACK_DIRECTORY / "web" / "docs")


async def _describe_prompt(request: web.Request) -> web.Response:
    """Return the workflow id and node ids of a running or finished prompt."""
    item = find_started_item(request.match_info["prompt_id"])
    if item is None:
        return web.json_response({"workflow_id": None, "node_ids": []})
    workflow = item.extra_data.get("extra_pnginfo", {}).get("workflow", {})
    return web.json_response({"workflow_id": workflow.get("id"), "node_ids": list(item.prompt)})
