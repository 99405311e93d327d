"""Run the quickstart on a real server, and write its result and a comparison to output/."""

from __future__ import annotations

import json
import shutil
import tempfile
import time
from pathlib import Path

from scripts.comfyui.server import Server
from scripts.environment import ROOT
from scripts.workflows.schema import find_node_id, workflow_to_prompt

# Maps each file that the demo writes to the title of the quickstart's node that makes its image.
OUTPUT_NODE_TITLES = {
    "result.png": "Result",
    "comparison.png": "TFDSRSpectrumReport",
    "analysis.png": "Frequency Analyzer, off",
}


def run_demo(output_directory: Path) -> None:
    """Write result.png, comparison.png and analysis.png to `output_directory`."""
    workflow = json.loads((ROOT / "workflows" / "quickstart.json").read_text())
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as base_directory, Server(Path(base_directory)) as server:
        prompt = workflow_to_prompt(workflow, server.request("/object_info"))
        start_time = time.monotonic()
        outputs = server.run(prompt)
        print(f"The quickstart ran in {time.monotonic() - start_time:.1f} s.")
        for file_name, title in OUTPUT_NODE_TITLES.items():
            path = server.get_image_path(outputs[find_node_id(prompt, title)])
            shutil.copy(path, output_directory / file_name)
    print(outputs[find_node_id(prompt, "TFDSRSpectrumReport")]["tfdsr_status"][0])
    print(f"Wrote {', '.join(OUTPUT_NODE_TITLES)} in {output_directory}")


if __name__ == "__main__":
    run_demo(ROOT / "output")
