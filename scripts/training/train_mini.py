"""Fine-tune TFDSR Mini through its sampler, on one CPU thread. Run it again to resume.

python -m scripts.training.train_mini OUTPUT.safetensors [--start WEIGHTS] [--seconds N]
"""

from __future__ import annotations

import argparse
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scripts.training.losses import compute_perceptual_loss
from scripts.training.mini_dataset import MiniDataset, load_mini_dataset
from scripts.training.optimization import Trainer, save_half_weights
from tfdsr import Enhancer
from tfdsr.diffusion.noise_schedule import TIMESTEP_COUNT, get_timesteps
from tfdsr.diffusion.sampling import Network, sample_euler
from tfdsr.diffusion.unet import UNet, load_unet
from tfdsr.mini.model import MINI
from tfdsr.torch_utils import CPU

# (batch size, crop size), at about equal cost. Group norm's statistics depend on the crop size.
BATCH_SHAPES = ((4, 132), (4, 132), (2, 196), (3, 164), (4, 132), (2, 196), (1, 288))
PENULTIMATE_STEP_WEIGHT = 0.15


def draw_timesteps() -> list[float]:
    """Mostly the default two steps. The rest represent other KSampler settings."""
    if random.random() < 0.8:
        return get_timesteps(MINI.scheduler, MINI.step_count)
    count = random.randint(4, 12) if random.random() < 0.35 else random.randint(2, 3)
    last = 0 if count > 2 and random.random() < 0.6 else random.uniform(0, TIMESTEP_COUNT / count)
    spacing = torch.linspace(1, 0, count) ** random.uniform(1, 2)
    return (last + spacing * (TIMESTEP_COUNT - 1 - last)).round().tolist()


def sample_last_predictions(
    unet: UNet, low_res: Tensor, timesteps: list[float], enhancer: Enhancer
) -> list[Tensor]:
    """The decoded predictions of the last two steps, which alone carry gradients."""
    predictions: list[Tensor] = []

    def denoise(network: Network, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        with torch.set_grad_enabled(len(predictions) >= len(timesteps) - 2):
            predictions.append(MINI.denoise(network, x, sigma, condition))
        return predictions[-1]

    condition = MINI.build_condition(low_res)
    latent = MINI.get_initial_latent(condition)
    noise = torch.randn(latent.shape)
    sample_euler(unet, denoise, latent, noise, condition, timesteps, enhancer=enhancer)
    return [MINI.decode(prediction, low_res) for prediction in predictions[-2:]]


def train_mini(dataset: MiniDataset, start: Path, output: Path, seconds: float) -> None:
    unet = load_unet(start, CPU).requires_grad_()
    trainer = Trainer(
        unet,
        output.with_suffix(".checkpoint"),
        learning_rate=1.35e-3,
        warmup_steps=20,
        average_decay=0.998,
    )
    rng = np.random.default_rng()
    batch_shapes = itertools.cycle(BATCH_SHAPES)

    def compute_loss() -> Tensor:
        target, low_res = dataset.draw_batch(rng, *next(batch_shapes))
        penultimate, final = sample_last_predictions(unet, low_res, draw_timesteps(), Enhancer(0))
        penultimate_loss = PENULTIMATE_STEP_WEIGHT * F.l1_loss(penultimate, target)
        return compute_perceptual_loss(final, target, low_res) + penultimate_loss

    trainer.run(
        compute_loss,
        seconds,
        lambda: save_half_weights(trainer.average, output, trainer.step_count),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--start", type=Path, default=MINI.weights_path)
    parser.add_argument("--seconds", type=float, default=4 * 3600)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train_mini(load_mini_dataset(), arguments.start, arguments.output, arguments.seconds)


if __name__ == "__main__":
    main()
