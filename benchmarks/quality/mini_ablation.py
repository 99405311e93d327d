"""The paper's ablation on TFDSR Mini and the report split.

python -m benchmarks.quality.mini_ablation
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from benchmarks.quality.evaluation import Evaluator, add_heavy_noise, make_low_res
from benchmarks.speed.timing import print_header, print_row
from scripts.training.datasets import load_center_squares
from tfdsr import Enhancer, load_apem, upscale
from tfdsr.enhancement.schedule import AlwaysOnSchedule
from tfdsr.mini.model import MINI


def benchmark_variants(
    title: str, evaluator: Evaluator, low_res: Tensor, variants: Mapping[str, tuple[Enhancer, int]]
) -> None:
    """Print the scores of each variant (enhancer, steps) relative to the unpatched model."""
    print_header(title, "Y-PSNR / LPIPS against off", "DINOv2")
    results = upscale(low_res, Enhancer(0)).split(1)
    baseline = evaluator(results)
    print_row(["Off", "", f"{evaluator.measure_dino_distance(results):.3f}"])
    for name, (enhancer, steps) in variants.items():
        results = upscale(low_res, enhancer, steps=steps).split(1)
        dino_distance = evaluator.measure_dino_distance(results)
        print_row([name, evaluator(results).format_change(baseline), f"{dino_distance:.3f}"])


def main() -> None:
    ground_truth = load_center_squares("report")
    evaluator = Evaluator(ground_truth.split(1))
    low_res = make_low_res(ground_truth, "clean")
    apem = load_apem(MINI.apem_path)
    clean_variants = {
        "HLEM, tuned (the default)": (Enhancer(1, MINI.hlem), MINI.step_count),
        "HLEM, the paper's gains": (Enhancer(), MINI.step_count),
        "The bundled APEM too": (Enhancer(1, MINI.hlem, apem=apem), MINI.step_count),
        **{f"Off, {steps} step(s)": (Enhancer(0), steps) for steps in (1, 4, 20)},
    }
    noisy_variants = {
        "The bundled APEM": (Enhancer(1, MINI.hlem, apem=apem), MINI.step_count),
        "The same, with no timestep division": (
            Enhancer(1, MINI.hlem, AlwaysOnSchedule(), apem),
            MINI.step_count,
        ),
    }
    benchmark_variants("Clean", evaluator, low_res, clean_variants)
    benchmark_variants("Heavy noise", evaluator, add_heavy_noise(low_res), noisy_variants)


if __name__ == "__main__":
    main()
