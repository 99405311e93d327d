"""Score HLEM gains and APEM files for a bundled model, on the tuning split only.

python -m benchmarks.quality.gain_search MODEL [APEM_FILE ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from torch import Tensor

from benchmarks.quality.evaluation import DEGRADATION_TYPES, Evaluator, MeanScores, make_low_res
from benchmarks.speed.timing import print_header, print_row
from scripts.training.datasets import load_center_squares
from tfdsr import HLEM, Enhancer, load_apem, upscale
from tfdsr.upscaling import BUNDLED_MODELS

GAINS = (
    (0.9, 0.05),
    (0.4, 0),
    (-0.4, 0),
    (-1, 0),
    (0, -0.1),
    (0, -0.2),
    (0.2, -0.1),
    (0.4, -0.1),
    (-0.6, -0.25),
    (0, 0.1),
    (0, 0.2),
    (0, 0.35),
    (-0.3, 0.2),
    (0.3, 0.2),
)
OTHER_CUTOFFS = (HLEM(0, 0.2, 0.1), HLEM(0, 0.2, 0.8), HLEM(-0.4, 0, 0.1), HLEM(0.4, 0, 0.1))


def benchmark_candidates(
    ground_truth: Tensor, candidates: Mapping[str, Enhancer], model: str = "mini"
) -> None:
    """Print each candidate's scores on (B, 3, H, W) `ground_truth`, relative to no patch."""
    evaluator = Evaluator(ground_truth.split(1))
    inputs = [make_low_res(ground_truth, name) for name in DEGRADATION_TYPES]
    baselines = [
        evaluator(upscale(low_res, Enhancer(0), model=model).split(1)) for low_res in inputs
    ]
    print_header("Y-PSNR / LPIPS against off", *DEGRADATION_TYPES)
    for name, enhancer in candidates.items():
        scores = [evaluator(upscale(low_res, enhancer, model=model).split(1)) for low_res in inputs]
        print_row([name, *map(MeanScores.format_change, scores, baselines)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(BUNDLED_MODELS))
    parser.add_argument("apem_files", nargs="*")
    arguments = parser.parse_args()
    settings = [*(HLEM(*gains) for gains in GAINS), *OTHER_CUTOFFS]
    candidates = {str(hlem): Enhancer(hlem=hlem) for hlem in settings}
    candidates |= {
        path: Enhancer(hlem=HLEM(0, 0), apem=load_apem(path)) for path in arguments.apem_files
    }
    benchmark_candidates(load_center_squares("tune", 192), candidates, arguments.model)


if __name__ == "__main__":
    main()
