"""Sort the pack's entries in the Templates dialog, which ComfyUI lists in file system order."""

from __future__ import annotations

import json
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

_PACK_DIRECTORY_NAME = Path(__file__).parents[2].name
_ROUTE_PATHS = ("/workflow_templates", "/api/workflow_templates")
_FIRST_TEMPLATES = ("quickstart", "upscale", "upscale_model_finish")


@web.middleware
async def sort_templates(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Other responses, and other packs' entries, are returned unchanged."""
    response = await handler(request)
    if request.path not in _ROUTE_PATHS or not isinstance(response, web.Response):
        return response
    if response.content_type == "application/json" and response.text:
        templates = json.loads(response.text)
        if names := templates.get(_PACK_DIRECTORY_NAME):
            first_names = [name for name in _FIRST_TEMPLATES if name in names]
            templates[_PACK_DIRECTORY_NAME] = first_names + sorted({*names} - {*first_names})
            response.text = json.dumps(templates)
    return response
