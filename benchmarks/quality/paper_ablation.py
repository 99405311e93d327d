"""The paper's Table 2, on TFDSR Reference or on a Stable Diffusion x4 upscaler checkpoint.

    python -m benchmarks.quality.paper_ablation
    COMFYUI_OPTIONS= python -m benchmarks.quality.paper_ablation --checkpoint FILE --images DIRECTORY

Each ground truth image is center-cropped and degraded in three ways, and the scores are means over
all of them. With a checkpoint, the APEM rows need --apem. The paper's six metrics are computed where
pyiqa is installed and has their weights; PSNR, SSIM and LPIPS on VGG16 always are.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.quality.evaluation import DEGRADATION_TYPES, Evaluator, make_low_res
from benchmarks.speed.timing import print_header, print_row
from scripts.comfyui.in_process import InProcessComfyUI, start_comfyui
from scripts.training.datasets import load_center_squares
from tfdsr import HLEM, Schedule, TFDSRError
from tfdsr.enhancement.hlem import MASKS
from tfdsr.image.ops import quantize_to_8bit
from tfdsr.image.reader import read_srgb_frames
from tfdsr.image_suffixes import has_image_suffix
from tfdsr.metrics.registry import Metric
from tfdsr.reference.model import REFERENCE

PAPER_METRICS = ("psnr", "ssim", "lpips", "musiq", "clipiqa", "maniqa")

# (MODEL, a (1, 3, height, width) low-resolution image) -> its x4 upscale
Upscaler = Callable[[Any, Tensor], Tensor]


def build_variants(
    comfyui: InProcessComfyUI, model: Any, hlem: HLEM, schedule: Schedule, apem: Any
) -> dict[str, Any]:
    """Map each row's name to the patched `model`. `apem` may be None."""
    always_on = comfyui.get_module("tfdsr.enhancement.schedule").AlwaysOnSchedule()
    variants: dict[str, dict[str, Any]] = {"Baseline": {"strength": 0.0}}
    if apem is not None:
        variants["APEM"] = {"low_gain": 0.0, "high_gain": 0.0, "apem": apem}
    variants["HLEM"] = asdict(hlem)
    if apem is not None:
        variants["HLEM and APEM"] = {**asdict(hlem), "apem": apem}
    name, inputs = list(variants.items())[-1]
    variants[f"{name}, no timestep division"] = {**inputs, "schedule": always_on}
    for mask in MASKS:
        variants[f"HLEM at the paper's gains, `{mask}`"] = {"mask": mask}
    return {
        name: comfyui("TFDSRModelPatch", model=model, **{"schedule": schedule, **inputs})
        for name, inputs in variants.items()
    }


def create_reference_upscaler(comfyui: InProcessComfyUI, **sampler_settings: Any) -> Upscaler:
    def upscale(model: Any, low_res: Tensor) -> Tensor:
        _, inputs, vae = comfyui.load_reference_model(low_res.movedim(1, -1), **sampler_settings)
        return comfyui.sample_image(model, inputs, vae).movedim(-1, 1)

    return upscale


def create_x4_upscaler(
    comfyui: InProcessComfyUI, vae: Any, conditioning: dict[str, Any], **sampler_settings: Any
) -> Upscaler:
    """`conditioning` has the text's `positive` and `negative`."""

    def upscale(model: Any, low_res: Tensor) -> Tensor:
        positive, negative, latent = comfyui(
            "SD_4XUpscale_Conditioning", images=low_res.movedim(1, -1), **conditioning
        )
        inputs = {"positive": positive, "negative": negative, "latent_image": latent}
        upscaled = comfyui.sample_image(model, inputs | sampler_settings, vae)
        corrected: Tensor = comfyui(
            "TFDSRColorFix", image=upscaled, reference=low_res.movedim(1, -1), method="adain"
        )
        return corrected.movedim(-1, 1).float().cpu()

    return upscale


def load_metrics(names: Sequence[str], device: torch.device) -> dict[str, Metric]:
    metrics = {}
    for name in names:
        try:
            metrics[name] = Metric(name, device)
        except TFDSRError as error:
            print(f"{name} is omitted. {error}")
    return metrics


def benchmark_variants(
    upscale: Upscaler,
    variants: dict[str, Any],
    ground_truths: Sequence[Tensor],
    metrics: dict[str, Metric],
) -> None:
    """Print a table with a row for each MODEL. Each ground truth is (1, 3, height, width)."""
    scores: dict[str, list[list[float]]] = {name: [] for name in variants}
    for ground_truth in ground_truths:
        evaluator = Evaluator([ground_truth])
        for degradation_type in DEGRADATION_TYPES:
            low_res = make_low_res(ground_truth, degradation_type)
            for name, model in variants.items():
                result = quantize_to_8bit(upscale(model, low_res))
                values = [float(metric(result, ground_truth)) for metric in metrics.values()]
                scores[name].append([*values, evaluator([result]).lpips])
    print_header("Variant", *metrics, "lpips (VGG16)")
    for name, rows in scores.items():
        print_row([name, *(f"{mean:.4f}" for mean in torch.tensor(rows).mean(0))])


def load_center_crops(directory: Path, max_side: int) -> list[Tensor]:
    """Crops of up to `max_side` pixels, whose sides are multiples of 32."""
    crops = []
    for path in sorted(filter(has_image_suffix, directory.iterdir())):
        image = next(iter(read_srgb_frames(path)))[:, :3].expand(-1, 3, -1, -1)
        for axis in (-2, -1):
            side = min(max_side, image.shape[axis]) // 32 * 32
            image = image.narrow(axis, (image.shape[axis] - side) // 2, side)
        crops.append(image)
    return crops


def load_reference_model(comfyui: InProcessComfyUI, weights_path: Path | None = None) -> Any:
    """Return TFDSR Reference, with the U-Net weights in `weights_path` if that is given."""
    model, _, _ = comfyui.load_reference_model(torch.zeros(1, 8, 8, 3))
    if weights_path is not None:
        with torch.inference_mode():
            model.model.diffusion_model.load_state_dict(load_file(weights_path))
    return model


def load_x4_checkpoint(
    comfyui: InProcessComfyUI, path: Path, prompt: str, **sampler_settings: Any
) -> tuple[Any, Upscaler]:
    import comfy.sd  # importable only after ComfyUI has started

    with torch.inference_mode():
        model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(str(path))
    conditioning = {
        name: comfyui("CLIPTextEncode", clip=clip, text=text)
        for name, text in (("positive", prompt), ("negative", ""))
    }
    return model, create_x4_upscaler(comfyui, vae, conditioning, **sampler_settings)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, help="default: TFDSR Reference")
    parser.add_argument("--images", type=Path, help="a directory; default: the report split")
    parser.add_argument("--apem", type=Path, help="default: TFDSR Reference's, or none")
    parser.add_argument("--control", type=Path, help="fine-tuned weights of TFDSR Reference")
    parser.add_argument("--gains", type=float, nargs=2, metavar=("LOW", "HIGH"))
    parser.add_argument("--steps", type=int, help="default: 10, or 50 with a checkpoint")
    parser.add_argument("--prompt", default="clean, high-resolution, 8k")
    parser.add_argument("--cfg", type=float, default=5.5, help="for a checkpoint")
    parser.add_argument("--max-side", type=int, default=512)
    parser.add_argument("--metrics", nargs="+", default=PAPER_METRICS)
    return parser


def main() -> None:
    parser = create_parser()
    arguments = parser.parse_args()
    if arguments.checkpoint and arguments.control:
        parser.error("--control applies only to TFDSR Reference. Omit it or --checkpoint.")
    if arguments.images is None:
        ground_truths = list(load_center_squares("report").split(1))
    elif not (ground_truths := load_center_crops(arguments.images, arguments.max_side)):
        parser.error(f"{arguments.images} contains no images.")

    comfyui = start_comfyui()
    if arguments.checkpoint is None:
        model = load_reference_model(comfyui)
        upscale = create_reference_upscaler(comfyui, steps=arguments.steps or REFERENCE.step_count)
        hlem, schedule = REFERENCE.hlem, REFERENCE.schedule
        apem_path = arguments.apem or REFERENCE.apem_path
    else:
        settings = {"steps": arguments.steps or 50, "cfg": arguments.cfg, "sampler_name": "euler"}
        model, upscale = load_x4_checkpoint(
            comfyui, arguments.checkpoint, arguments.prompt, **settings
        )
        hlem, schedule, apem_path = HLEM(), Schedule(), arguments.apem
    if arguments.gains:
        hlem = replace(hlem, low_gain=arguments.gains[0], high_gain=arguments.gains[1])
    apem = apem_path and comfyui.get_module("tfdsr").load_apem(apem_path)
    variants = build_variants(comfyui, model, hlem, schedule, apem)
    if arguments.control:
        variants["All weights fine-tuned"] = load_reference_model(comfyui, arguments.control)
    metrics = load_metrics(arguments.metrics, model.load_device)
    benchmark_variants(upscale, variants, ground_truths, metrics)


if __name__ == "__main__":
    main()
