"""Compare Guide with similar nodes on TFDSR Reference, and render its help image.

python -m benchmarks.quality.guide [DETAIL_DAEMON_DIRECTORY]
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.quality.evaluation import (
    HELP_IMAGE_DIRECTORY,
    make_low_res,
    measure_detail_db,
    save_help_image,
)
from benchmarks.speed.timing import print_header, print_row
from scripts.comfyui.in_process import InProcessComfyUI, start_comfyui
from scripts.training.datasets import load_center_squares
from tfdsr import fix_color
from tfdsr.diffusion.source_features import upsample_bicubic
from tfdsr.metrics.full_reference import compute_psnr_y

SIDE = 192


def run_img2img(
    comfyui: InProcessComfyUI,
    low_res: Tensor,
    patch_model: Callable[[Any], Any] = lambda model: model,
    sampler: Any = None,
    **schedule: Any,
) -> Tensor:
    """Resample the bicubic upscale of (B, 3, H, W) `low_res`, by default at denoise 0.7."""
    model, inputs, vae = comfyui.load_reference_model(low_res.movedim(1, -1))
    schedule = {"scheduler": "normal", "steps": 20, "denoise": 0.7, **schedule}
    latent, _ = comfyui(
        "SamplerCustom",
        model=patch_model(model),
        sampler=sampler or comfyui("KSamplerSelect", sampler_name="euler"),
        sigmas=comfyui("BasicScheduler", model=model, **schedule),
        **{name: inputs[name] for name in ("positive", "negative", "latent_image", "cfg")},
    )
    images: Tensor = comfyui("VAEDecode", vae=vae, samples=latent)
    return images.movedim(-1, 1)


def bind_node(comfyui: InProcessComfyUI, node_id: str, **inputs: Any) -> Callable[[Any], Any]:
    return lambda model: comfyui(node_id, model=model, **inputs)


def benchmark_guide(
    comfyui: InProcessComfyUI, low_res: Tensor, peer_samplers: Mapping[str, Any], steps: int = 20
) -> None:
    """Print each variant's Y-PSNR to the bicubic upscale of `low_res`, and its change in detail."""
    source = upsample_bicubic(low_res).clamp(0, 1)
    run = functools.partial(run_img2img, comfyui, low_res, steps=steps)
    guide = functools.partial(bind_node, comfyui, "TFDSRGuide")

    def print_scores(name: str, images: Tensor, baseline: Tensor) -> None:
        detail_db = measure_detail_db([images]) - measure_detail_db([baseline])
        print_row([name, f"{compute_psnr_y(images, source).mean():.1f}", f"{detail_db:+.1f}"])

    print_header(f"Denoise 0.7, {steps} steps", "Y-PSNR to the source", "Fine detail, dB")
    baseline = run()
    print_scores("No node", baseline, baseline)
    print_scores("Guide, its defaults", run(guide()), baseline)
    print_scores("Guide, `fidelity` 1", run(guide(fidelity=1, detail=0)), baseline)
    print_scores("Guide, `detail` 0.5", run(guide(fidelity=0, detail=0.5)), baseline)
    print_scores("Color Fix afterward", fix_color(baseline, source), baseline)
    print_scores("FreSca, its defaults", run(bind_node(comfyui, "FreSca")), baseline)
    for name, sampler in peer_samplers.items():
        print_scores(name, run(sampler=sampler), baseline)
    print_scores("No node, at denoise 0.3", run(denoise=0.3), baseline)
    schedule: dict[str, Any] = {"steps": 4, "denoise": 0.2}
    guided = run(guide(fidelity=0, detail=0.5), **schedule)
    print_scores("`detail` 0.5, 4 steps at denoise 0.2", guided, run(**schedule))


def save_guide_help_image(
    comfyui: InProcessComfyUI, low_res: Tensor, output_directory: Path = HELP_IMAGE_DIRECTORY
) -> None:
    def run_guided(fidelity: float, detail: float) -> Tensor:
        guide = bind_node(comfyui, "TFDSRGuide", fidelity=fidelity, detail=detail)
        return run_img2img(comfyui, low_res, guide)

    fidelity = {f"fidelity {x:g}": run_guided(x, 0) for x in (0, 0.25, 0.5, 1)}
    detail = {f"detail {x:g}": run_guided(0, x) for x in (-1, -0.5, 0, 0.5, 1)}
    first_row = {"source": upsample_bicubic(low_res), **fidelity}
    save_help_image("guide", first_row, detail, output_directory=output_directory)


def main(pack_directories: list[str]) -> None:
    comfyui = start_comfyui()
    peer_samplers = {}
    for directory in pack_directories:
        asyncio.run(importlib.import_module("nodes").load_custom_node(directory))
        peer_samplers["Detail Daemon, its defaults"] = comfyui(
            "DetailDaemonSamplerNode", sampler=comfyui("KSamplerSelect", sampler_name="euler")
        )
    low_res = make_low_res(load_center_squares("report", SIDE), "clean")
    benchmark_guide(comfyui, low_res, peer_samplers)
    save_guide_help_image(comfyui, low_res[10:11])


if __name__ == "__main__":
    main(sys.argv[1:])
