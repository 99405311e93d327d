"""Measure TFDSR Reference on the report split: python -m benchmarks.quality.reference"""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.quality.evaluation import (
    DEGRADATION_TYPES,
    Evaluator,
    MeanScores,
    make_low_res,
    measure_detail_db,
)
from benchmarks.speed.timing import print_header, print_row
from scripts.comfyui.in_process import InProcessComfyUI, start_comfyui
from scripts.training.datasets import load_center_squares
from tfdsr import Enhancer, upscale
from tfdsr.diffusion.source_features import upsample_bicubic


def benchmark_step_counts(ground_truth: Tensor, step_counts: Sequence[int]) -> None:
    """Print the scores of the unpatched model at each step count, and of the patched one."""
    upscalers: dict[str, Callable[[Tensor], Tensor]] = {"Bicubic": upsample_bicubic}
    run_reference = functools.partial(upscale, model="reference")
    for steps in step_counts:
        upscalers[f"Off, {steps} step(s)"] = functools.partial(
            run_reference, enhancer=Enhancer(0), steps=steps
        )
    upscalers |= {"Patched": run_reference, "TFDSR Mini": upscale}
    evaluator = Evaluator(ground_truth.split(1))
    inputs = [make_low_res(ground_truth, name) for name in DEGRADATION_TYPES]
    truth_detail_db = measure_detail_db([ground_truth])
    print_header("Y-PSNR / LPIPS", *DEGRADATION_TYPES, "Mean", "DINOv2", "Detail, dB")
    for name, upscaler in upscalers.items():
        results = [upscaler(low_res).split(1) for low_res in inputs]
        scores = list(map(evaluator, results))
        mean = MeanScores(*torch.tensor(scores).mean(0).tolist())
        dino_distance = statistics.fmean(map(evaluator.measure_dino_distance, results))
        detail_db = statistics.fmean(map(measure_detail_db, results)) - truth_detail_db
        print_row([name, *scores, mean, f"{dino_distance:.3f}", f"{detail_db:+.1f}"])


def benchmark_analyzer(comfyui: InProcessComfyUI, ground_truth: Tensor) -> None:
    """Print how many images have both splits in the paper's order, and each split's range."""
    print_header("Source", "Both splits", "`phase_until`", "`low_until`")
    for degradation_type in DEGRADATION_TYPES:
        switch_points = defaultdict(list)
        found_count = 0
        for low_res in make_low_res(ground_truth, degradation_type).movedim(1, -1).split(1):
            model, inputs, vae = comfyui.load_reference_model(low_res)
            analysis = comfyui("TFDSRFrequencyAnalyzer", model=model, vae=vae, **inputs)[1]
            found_count += len(analysis.switch_points) == len(analysis.splits)
            for name, progress in analysis.switch_points.items():
                switch_points[name].append(progress)
        ranges = (_format_range(switch_points[name]) for name in ("phase_until", "low_until"))
        print_row([degradation_type, f"{found_count} of {len(ground_truth)}", *ranges])


def _format_range(values: Sequence[float]) -> str:
    if not values:
        return "none"
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    ground_truth = load_center_squares("report")
    benchmark_analyzer(start_comfyui(), ground_truth)
    benchmark_step_counts(ground_truth, (1, 2, 4, 10, 20))


if __name__ == "__main__":
    main()
