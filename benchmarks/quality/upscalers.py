"""Compare upscalers on Set5 and the report split.

    python -m benchmarks.quality.upscalers SET5_DIRECTORY [MODEL_FILE ...]

With no model file it scores bicubic and TFDSR Mini. Otherwise it scores each upscale model, alone
and with Finish.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from benchmarks.quality.evaluation import DEGRADATION_TYPES, Evaluator, make_low_res
from benchmarks.speed.timing import benchmark_interleaved, print_header, print_row
from scripts.training.datasets import load_center_squares
from scripts.training.finish_dataset import load_upscale_model
from tfdsr import Enhancer, finish, upscale
from tfdsr.diffusion.source_features import upsample_bicubic
from tfdsr.image.ops import pil_to_tensor

Upscaler = Callable[[Tensor], Tensor]


class EvaluationSet(NamedTuple):
    evaluator: Evaluator
    low_res_images: Sequence[Tensor]


def build_evaluation_sets(set5_directory: Path, report_images: Tensor) -> dict[str, EvaluationSet]:
    """Return Set5, and (B, 3, H, W) `report_images` under each degradation type, by name."""
    set5_images = []
    for path in sorted(set5_directory.iterdir()):
        image = pil_to_tensor(Image.open(path).convert("RGB"))
        set5_images.append(image[..., : image.shape[2] // 4 * 4, : image.shape[3] // 4 * 4])
    set5_low_res = [make_low_res(image, "clean") for image in set5_images]
    evaluation_sets = {"Set5": EvaluationSet(Evaluator(set5_images), set5_low_res)}
    evaluator = Evaluator(report_images.split(1))
    for name in DEGRADATION_TYPES:
        evaluation_sets[name] = EvaluationSet(evaluator, make_low_res(report_images, name).split(1))
    return evaluation_sets


def benchmark_mini(evaluation_sets: Mapping[str, EvaluationSet], timing_input: Tensor) -> None:
    upscalers: dict[str, Upscaler] = {
        "Bicubic": upsample_bicubic,
        "Mini, patch off": lambda low_res: upscale(low_res, Enhancer(0)),
        "Mini, patch on": upscale,
    }
    _benchmark_upscalers(upscalers, evaluation_sets, timing_input)


def benchmark_model(
    name: str, model: Upscaler, evaluation_sets: Mapping[str, EvaluationSet], timing_input: Tensor
) -> None:
    upscalers = {name: model, "With Finish": lambda low_res: finish(model(low_res), low_res).images}
    _benchmark_upscalers(upscalers, evaluation_sets, timing_input)


@torch.no_grad()
def _benchmark_upscalers(
    upscalers: Mapping[str, Upscaler],
    evaluation_sets: Mapping[str, EvaluationSet],
    timing_input: Tensor,
) -> None:
    """Print each upscaler's Y-PSNR / LPIPS, and its time on (1, 3, S, S) `timing_input`."""
    print_header("Upscaler", *evaluation_sets, f"{timing_input.shape[-1]} px input")
    for name, upscaler in upscalers.items():
        scores = [
            evaluator([upscaler(image) for image in low_res_images])
            for evaluator, low_res_images in evaluation_sets.values()
        ]
        print_row([name, *scores, _time_upscaler(upscaler, timing_input)])


def _time_upscaler(upscaler: Upscaler, low_res: Tensor) -> str:
    (seconds,) = benchmark_interleaved(lambda: upscaler(low_res), rounds=1)
    return f"{seconds:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare upscalers on Set5 and the report split.")
    parser.add_argument("set5_directory", type=Path)
    parser.add_argument("model_files", type=Path, nargs="*")
    arguments = parser.parse_args()
    evaluation_sets = build_evaluation_sets(arguments.set5_directory, load_center_squares("report"))
    low_res = make_low_res(load_center_squares("report", 512), "clean")
    if not arguments.model_files:
        benchmark_mini(evaluation_sets, low_res[:1])
    for path in arguments.model_files:
        benchmark_model(path.stem, load_upscale_model(path), evaluation_sets, low_res[:1])


if __name__ == "__main__":
    main()
