"""Train Finish's network on the examples of `finish_dataset`.

    python -m scripts.training.train_finish EXAMPLE_DIRECTORY OUTPUT_DIRECTORY

It writes finish.safetensors, and resumes from the checkpoint in OUTPUT_DIRECTORY.
"""

from __future__ import annotations

import argparse
import math
import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import gaussian_blur

from scripts.training.losses import compute_lpips_loss
from scripts.training.optimization import Trainer, save_half_weights
from scripts.training.tile_dataset import to_float
from tfdsr.finishing.bands import correct_rows, split_bands
from tfdsr.finishing.network import FinishNetwork
from tfdsr.image.device_tiles import resize_in_chunks
from tfdsr.image.ops import compute_luma, quantize_to_8bit
from tfdsr.torch_utils import CPU

UPSCALER_WEIGHTS = {
    "photo": 43,
    "anime": 20,
    "identity": 21,
    "diffusion": 9,
    "mini": 4,
    "lanczos": 3,
}
LPIPS_UPSCALERS = ("photo", "anime", "mini")  # these get a batch's LPIPS crops first
BATCH_SIZE = 6
RESCALE_PROBABILITY = 0.08
COLOR_SHIFT_PROBABILITY = 0.12
NOISE_PROBABILITY = 0.3  # for a clean source
BLUR_PROBABILITY = 0.2  # for the source of an "identity" or "diffusion" example
BAND_GAIN_PROBABILITY = 0.45  # for an "identity" example
LOG_MSE_WEIGHT = 0.02
ENERGY_WEIGHT = 0.05
# LPIPS's noisy gradient lowers the weight of every source alike, which this prevents for clean ones.
CLEAN_LOW_BAND_WEIGHT = 0.06
DAMAGED_LOW_BAND_WEIGHT = 0.012
MIN_RMS_ERROR = 0.008  # below it, an example's log error is nearly constant
MIN_BAND_RMS = 1 / 255
LPIPS_START_STEP = 600  # LPIPS takes most of a step's time
LPIPS_CROP_COUNT = 3
LPIPS_CROP_SIZE = 68


class Example(NamedTuple):
    upscaled: Tensor
    source: Tensor
    target: Tensor
    is_clean: bool


class ExampleSampler:
    """Draws augmented examples. A shard's file name starts with a key of `UPSCALER_WEIGHTS`."""

    def __init__(self, example_directory: Path) -> None:
        self._examples: dict[str, list[tuple[Tensor, ...]]] = defaultdict(list)
        for path in sorted(example_directory.glob("*.safetensors")):
            shard = load_file(path)
            columns = (shard[field].split(1) for field in Example._fields)
            self._examples[path.name.split("_")[0]] += zip(*columns, strict=True)

    def draw_batch(self) -> list[Example]:
        weights = [UPSCALER_WEIGHTS[name] for name in self._examples]
        names = random.choices(list(self._examples), weights, k=BATCH_SIZE)
        names.sort(key=lambda name: name not in LPIPS_UPSCALERS)
        return [self._draw_example(name) for name in names]

    def _draw_example(self, upscaler_name: str) -> Example:
        *images, is_clean = random.choice(self._examples[upscaler_name])
        for axis in (1, 2, 3):  # axis 3 swaps red and blue
            if random.random() < (0.5 if axis < 3 else 0.2):
                images = [image.flip(axis) for image in images]
        if random.random() < 0.5:
            images = [image.transpose(1, 2) for image in images]
        upscaled, source, target = map(to_float, images)
        if upscaler_name in ("identity", "diffusion") and random.random() < BLUR_PROBABILITY:
            blurred = gaussian_blur(source, [13, 13], [random.uniform(0.5, 3)] * 2)
            # This keeps the noise and the JPEG artifacts of a damaged source.
            artifacts = source - resize_in_chunks(target, source.shape[-2:], CPU)
            source = quantize_to_8bit(blurred + artifacts * random.random())
            is_clean = torch.tensor(False)
        elif upscaler_name == "identity" and random.random() < BAND_GAIN_PROBABILITY:
            # With a damaged source, oversharpening cannot be distinguished from restored detail.
            gain = (
                random.uniform(0.2, 0.8) if is_clean and random.random() < 0.6 else -random.random()
            )
            upscaled = apply_band_gain(upscaled, gain, source.shape[-1])
        if is_clean and random.random() < NOISE_PROBABILITY:
            source = add_source_noise(source)
        if random.random() < RESCALE_PROBABILITY:
            size = [random.randint(2 * source.shape[-1], target.shape[-1])] * 2
            upscaled, target = (
                quantize_to_8bit(resize_in_chunks(image, size, CPU)) for image in (upscaled, target)
            )
        if random.random() < COLOR_SHIFT_PROBABILITY:
            gain, offset = torch.randn(2, 3, 1, 1) * 0.03 + torch.randn(2, 1, 1, 1) * 0.04
            upscaled = quantize_to_8bit(upscaled * (1 + gain) + offset - gain / 2)
        return Example(upscaled, source, target, bool(is_clean))


def add_source_noise(source: Tensor) -> Tensor:
    """Add white or slightly correlated noise of 3 to 50 levels, which the upscaler has removed."""
    noise = torch.randn(random.choice([1, 3, 3]), *source.shape[-2:])
    noise = gaussian_blur(noise, [5, 5], [random.uniform(0.1, 0.8)] * 2)
    std = 3 * (50 / 3) ** random.random() / 255
    return quantize_to_8bit(source + noise * (std / noise.std()))


def apply_band_gain(images: Tensor, gain: float, source_size: int) -> Tensor:
    """Simulate an upscaler that oversharpens a wide band, or attenuates one below its detail."""
    fine_sigma = random.uniform(0.1, 0.3) if gain > 0 else random.uniform(0.3, 0.6)
    scale = images.shape[-1] / source_size
    fine, coarse = (
        gaussian_blur(images, [2 * math.ceil(2.5 * sigma) + 1] * 2, [sigma] * 2)
        for sigma in (fine_sigma * scale, random.uniform(0.7, 1.3) * scale)
    )
    return quantize_to_8bit(images + gain * (fine - coarse))


def predict_images(network: FinishNetwork, examples: list[Example]) -> list[Tensor]:
    """Run the network once on `examples`, which share a source size but not a scale."""
    bands = [split_bands(upscaled, source.shape[-2:], CPU) for upscaled, source, *_ in examples]
    inputs = [
        (example.source, band.low, band.middle, band.top_energy)
        for example, band in zip(examples, bands, strict=True)
    ]
    corrections = network(*map(torch.cat, zip(*inputs, strict=True))).split(1)
    return [
        correct_rows(upscaled, band.top, correction, slice(0, upscaled.shape[-2]), CPU).clamp(0, 1)
        for (upscaled, *_), band, correction in zip(examples, bands, corrections, strict=True)
    ]


def measure_band_log_rms(images: Tensor, source_size: int) -> Tensor:
    """Return the local log RMS of the two luma bands above the source's, as two channels."""
    luma = compute_luma(images)
    middle, low = (resize_in_chunks(luma, [factor * source_size] * 2, CPU) for factor in (2, 1))
    energies = [
        F.adaptive_avg_pool2d(
            (fine - resize_in_chunks(coarse, fine.shape[-2:], CPU)).square(), source_size // 5
        )
        for fine, coarse in ((luma, middle), (middle, low))
    ]
    return torch.cat(energies, 1).add(MIN_BAND_RMS**2).log() / 2


def compute_pixel_loss(prediction: Tensor, example: Example) -> Tensor:
    """L1 and log luma MSE, which favor blur, and the error in local band energy, which opposes it."""
    error = prediction - example.target
    log_mse = (compute_luma(error).square().mean() / MIN_RMS_ERROR**2).log1p()
    energy, target_energy = (
        measure_band_log_rms(image, example.source.shape[-1])
        for image in (prediction, example.target)
    )
    low_band_weight = CLEAN_LOW_BAND_WEIGHT if example.is_clean else DAMAGED_LOW_BAND_WEIGHT
    return (
        error.abs().mean()
        + LOG_MSE_WEIGHT * log_mse
        + ENERGY_WEIGHT * F.l1_loss(energy, target_energy)
        + low_band_weight * compute_low_band_loss(prediction, example)
    )


def compute_low_band_loss(prediction: Tensor, example: Example) -> Tensor:
    """The log MSE at the source's resolution, which teaches how reliable a source is.

    Unlike the full error, it is not dominated by detail that no input determines.
    """
    error = resize_in_chunks(prediction - example.target, example.source.shape[-2:], CPU)
    return (error.square().mean() / MIN_BAND_RMS**2).log1p()


def compute_batch_loss(network: FinishNetwork, examples: list[Example], step_count: int) -> Tensor:
    predictions = predict_images(network, examples)
    pairs = zip(predictions, examples, strict=True)
    loss = torch.stack([compute_pixel_loss(*pair) for pair in pairs]).mean()
    if step_count < LPIPS_START_STEP:
        return loss
    crops = []
    for prediction, example in zip(predictions[:LPIPS_CROP_COUNT], examples, strict=False):
        top, left = (random.randint(0, side - LPIPS_CROP_SIZE) for side in prediction.shape[-2:])
        pair = torch.stack([prediction, example.target])
        crops.append(pair[..., top : top + LPIPS_CROP_SIZE, left : left + LPIPS_CROP_SIZE])
    prediction_crops, target_crops = torch.cat(crops, 1)
    return loss + compute_lpips_loss(prediction_crops, target_crops.detach())


def train_network(example_directory: Path, output_directory: Path, seconds: float) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    sampler = ExampleSampler(example_directory)
    network = FinishNetwork()
    trainer = Trainer(
        network,
        output_directory / "checkpoint.pt",
        learning_rate=4e-3,
        warmup_steps=50,
        average_decay=0.998,
    )

    def compute_loss() -> Tensor:
        return compute_batch_loss(network, sampler.draw_batch(), trainer.step_count)

    def save_weights() -> None:
        path = output_directory / "finish.safetensors"
        save_half_weights(trainer.average, path, trainer.step_count)

    trainer.run(compute_loss, seconds, save_weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    train_network(arguments.example_directory, arguments.output_directory, arguments.minutes * 60)


if __name__ == "__main__":
    main()
