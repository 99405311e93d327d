"""Generate the files in workflows/ from their templates.

    python -m scripts.workflows.build [--thumbnails]

A workflow on the bundled model has its own output as its thumbnail. The others have their title.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from scripts.comfyui.server import Server
from scripts.environment import ROOT
from scripts.workflows import bundled_templates, sd_templates, third_party_schemas
from scripts.workflows.graph import Graph
from scripts.workflows.schema import Json, find_node_id, workflow_to_prompt
from tfdsr.plots.style import BACKGROUND, FOREGROUND, ORANGE, load_font, wrap_text

OUTPUT_DIRECTORY = ROOT / "workflows"
THUMBNAIL_SIZE = (400, 400)
# By template name: the title of the node whose output becomes the thumbnail.
THUMBNAIL_NODES = {
    "quickstart": "Result",
    "upscale": "Result",
    "analyze": "TFDSRFrequencyAnalyzer",
    "tune": "TFDSRTuner",
    "train_apem": "TFDSRTrainAPEM",
}
THUMBNAIL_LABELS = {"quickstart": "START HERE", "upscale": "ONE NODE"}


def build_all(schemas: Json) -> dict[str, Json]:
    """Return every workflow by file stem. `schemas` is the server's /object_info response."""
    workflows = {}
    for name, build_template in (bundled_templates.TEMPLATES | sd_templates.TEMPLATES).items():
        graph = Graph(schemas | third_party_schemas.SCHEMAS)
        note = build_template(graph)
        workflows[name] = graph.build_workflow(note)
    return workflows


def _render_output_thumbnail(server: Server, name: str, workflow: Json) -> Image.Image:
    prompt = workflow_to_prompt(workflow, server.request("/object_info"))
    output = server.run(prompt)[find_node_id(prompt, THUMBNAIL_NODES[name])]
    image = Image.open(server.get_image_path(output)).convert("RGB")
    thumbnail = ImageOps.pad(image, THUMBNAIL_SIZE, Image.Resampling.LANCZOS, BACKGROUND)
    if label := THUMBNAIL_LABELS.get(name):
        draw = ImageDraw.Draw(thumbnail)
        draw.rectangle((0, 250, thumbnail.width, 330), ORANGE)
        draw.text((thumbnail.width / 2, 290), label, BACKGROUND, load_font(56), "mm")
    return thumbnail


def _render_title_thumbnail(workflow: Json) -> Image.Image:
    note = workflow["nodes"][-1]["widgets_values"][0]
    title = note.splitlines()[0].removeprefix("### ")
    thumbnail = Image.new("RGB", THUMBNAIL_SIZE, BACKGROUND)
    lines = wrap_text(title, 40, thumbnail.width - 72)
    draw = ImageDraw.Draw(thumbnail)
    draw.text((36, 100), "TFDSR", ORANGE, load_font(34))
    draw.multiline_text((36, 156), "\n".join(lines), FOREGROUND, load_font(40), spacing=10)
    return thumbnail


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate the files in workflows/.")
    parser.add_argument("--thumbnails", action="store_true", help="also render the thumbnails")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as base_directory, Server(Path(base_directory)) as server:
        for name, workflow in build_all(server.request("/object_info")).items():
            (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(workflow, indent=1) + "\n")
            if not arguments.thumbnails:
                continue
            if name in THUMBNAIL_NODES:
                thumbnail = _render_output_thumbnail(server, name, workflow)
            else:
                thumbnail = _render_title_thumbnail(workflow)
            thumbnail.save(OUTPUT_DIRECTORY / f"{name}.jpg", quality=90)


if __name__ == "__main__":
    main()
