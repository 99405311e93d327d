"""Train TFDSR Mini's bundled APEM on very noisy images, with the model frozen.

python -m scripts.training.train_mini_apem OUTPUT.safetensors [--steps N] [--noise-std STD]
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scripts.training.losses import compute_perceptual_loss
from scripts.training.mini_dataset import MiniDataset, load_mini_dataset
from scripts.training.train_mini import sample_last_predictions
from tfdsr import Enhancer, save_apem
from tfdsr.diffusion.noise_schedule import get_timesteps
from tfdsr.diffusion.unet import load_unet
from tfdsr.fit.training import Training, TrainingSettings
from tfdsr.mini.model import MINI
from tfdsr.torch_utils import CPU

CROP_SIZES = (128, 180, 180, 240)  # APEM acts on a spectrum, so it must see several sizes


def train_mini_apem(
    dataset: MiniDataset, output: Path, *, steps: int, max_noise_std: float, example_count: int
) -> None:
    unet = load_unet(MINI.weights_path, CPU)
    timesteps = get_timesteps(MINI.scheduler, MINI.step_count)

    def compute_loss(enhancer: Enhancer, example: int, progress: float, seed: int) -> Tensor:
        rng = np.random.default_rng(example)
        target, low_res = dataset.draw_batch(rng, 1, CROP_SIZES[example % len(CROP_SIZES)])
        noise = torch.from_numpy(rng.standard_normal(low_res.shape, np.float32))
        low_res = (low_res + noise * max_noise_std * rng.uniform(0.5, 1)).clamp(0, 1)
        torch.manual_seed(seed)
        random.seed(seed)
        _, prediction = sample_last_predictions(unet, low_res, timesteps, enhancer)
        return compute_perceptual_loss(prediction, target, low_res)

    settings = TrainingSettings(steps, batch_size=1, learning_rate=0.004)
    training = Training(
        unet.config.skip_layout, compute_loss, example_count, settings, CPU, whole_runs=True
    )
    for step in training.steps():
        if step % 100 == 0:
            print(f"step {step}: loss {np.mean(training.losses[-100:]):.4f}", flush=True)
    save_apem(training.apem, output, training.record())
    print(training.report())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new .safetensors file")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--noise-std", type=float, default=0.25, help="the maximum; white is 1")
    arguments = parser.parse_args()
    train_mini_apem(
        load_mini_dataset(),
        arguments.output,
        steps=arguments.steps,
        max_noise_std=arguments.noise_std,
        example_count=100_000,
    )


if __name__ == "__main__":
    main()
