"""Generate Finish's training examples: a target, its low-resolution source and an upscaled image.

    python -m scripts.training.finish_dataset TILE_DIRECTORY EXAMPLE_DIRECTORY PHOTO_MODEL ANIME_MODEL

TILE_DIRECTORY comes from `prepare_tiles`. The models are 4x upscale model files that spandrel
loads. An interrupted run resumes at the first missing shard.
"""

from __future__ import annotations

import argparse
import io
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageFilter
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from scripts.training.datasets import load_split
from scripts.training.tile_dataset import augment_colors, to_uint8
from tfdsr import degrade, upscale
from tfdsr.degradation.presets import Severity
from tfdsr.external_models import load_external_model
from tfdsr.file_utils import atomic_write
from tfdsr.image.ops import (
    compute_luma,
    pil_to_tensor,
    quantize_to_8bit,
    resize_images,
    tensor_to_pil,
)

SOURCE_SIZE = 40
JPEG_MARGIN = 8  # source pixels; a random crop within it moves the JPEG grid
SHARD_SIZE = 20
TRAINING_DRAWINGS = slice(0, 400)  # the benchmark uses the others
DEGRADATION_WEIGHTS = {"clean": 27, "jpeg": 35, "noisy": 16, "blurred": 5, "degraded": 17}
# Defects that are easily mistaken for a clean source's texture.
SUBTLE_DEGRADATION_WEIGHTS = {"blurred": 50, "aliased": 25, "lossless_noise": 25}
SEVERITIES: tuple[Severity, ...] = ("paper", "paper", "light")
ALL_SCALES = (1, 1.5, 2, 3, 4, 4, 6, 8)
RESAMPLERS = (Image.Resampling.BICUBIC,) * 3 + (Image.Resampling.LANCZOS, Image.Resampling.BOX)

# Maps (ground truth, source) to (upscaled image, training target).
Upscaler = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Recipe(NamedTuple):
    upscaler: Upscaler
    scales: tuple[float, ...]
    shard_count: int
    drawing_probability: float
    degradation_weights: dict[str, int] = DEGRADATION_WEIGHTS


def load_upscale_model(path: Path) -> Callable[[Tensor], Tensor]:
    model = load_external_model(path)
    model.model.to(memory_format=torch.channels_last)
    return lambda images: quantize_to_8bit(
        model(images.contiguous(memory_format=torch.channels_last)).contiguous()
    )


class CropSampler:
    """Draws color-augmented square crops of tiles and drawings, and prefers detailed ones."""

    def __init__(self, tile_directory: Path) -> None:
        self._tile_paths = sorted(tile_directory.iterdir())
        self._drawings = load_split("drawings")[TRAINING_DRAWINGS]

    def draw_crop(self, size: int, drawing_probability: float = 0.0) -> Tensor:
        is_drawing = random.random() < drawing_probability
        while True:
            image = (
                random.choice(self._drawings)
                if is_drawing
                else Image.open(random.choice(self._tile_paths))
            )
            side = random.uniform(min(size, *image.size), min(3 * size, *image.size))
            left, top = (random.uniform(0, length - side) for length in image.size)
            box = (left, top, left + side, top + side)
            crop = pil_to_tensor(image.resize((size, size), Image.Resampling.LANCZOS, box))
            if random.random() < 0.05 + crop.diff().abs().mean() * 255 / 4:
                break
        if is_drawing:
            return 1 - crop if random.random() < 0.2 else crop
        return augment_colors(crop)


def degrade_crop(crop: Tensor, size: int, degradation_type: str) -> Tensor:
    """A `size` px source for `crop`, with the degradation that `degradation_type` names."""
    if degradation_type == "degraded":
        severity = random.choice(SEVERITIES)
        return degrade(
            resize_images(crop, (4 * size, 4 * size)), random.getrandbits(32), 4, severity
        )
    image = tensor_to_pil(crop[0])
    if degradation_type == "blurred":
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1) * image.width / size))
    if degradation_type == "aliased":
        side = round(size * random.uniform(1, 1.5))
        image = image.resize((side, side), Image.Resampling.NEAREST)
    source = pil_to_tensor(image.resize((size, size), random.choice(RESAMPLERS)))
    quality = random.choice([random.randint(80, 97)] * 3 + [random.randint(40, 80)])
    if degradation_type in ("noisy", "lossless_noise"):
        noise = torch.randn(1, random.choice([1, 3, 3]), size, size)
        source = quantize_to_8bit(source + noise * random.uniform(2, 10) / 255)
        quality = random.randint(60, 95)
    if random.random() < {"jpeg": 1, "noisy": 0.8, "blurred": 0.5}.get(degradation_type, 0):
        file = io.BytesIO()
        subsampling = random.choice(["4:2:0"] * 4 + ["4:4:4"])
        tensor_to_pil(source[0]).save(file, "JPEG", quality=quality, subsampling=subsampling)
        source = pil_to_tensor(Image.open(file))
    return source


def wrap_model(model: Callable[[Tensor], Tensor]) -> Upscaler:
    return lambda truth, source: (resize_images(model(source), truth.shape[-2:]), truth)


def interpolate_source(truth: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Lanczos, with an unsharp mask half of the time."""
    image = tensor_to_pil(source[0]).resize(list(truth.shape[-2:]), Image.Resampling.LANCZOS)
    if random.random() < 0.5:
        radius = random.uniform(0.3, 1) * truth.shape[-1] / source.shape[-1]
        image = image.filter(ImageFilter.UnsharpMask(radius, random.randint(50, 200), 0))
    return pil_to_tensor(image), truth


def simulate_diffusion(truth: Tensor, texture_image: Tensor) -> tuple[Tensor, Tensor]:
    """Move edges, shift colors and add the high band of the unrelated `texture_image`.

    The target keeps that texture, so the loss does not teach the network to remove it.
    """
    size = truth.shape[-2:]

    def draw_field(channel_count: int, resolution: int) -> Tensor:
        return resize_images(torch.randn(1, channel_count, resolution, resolution), size)

    def extract_high_band(images: Tensor) -> Tensor:
        return images - resize_images(resize_images(images, (SOURCE_SIZE, SOURCE_SIZE)), size)

    texture = extract_high_band(compute_luma(texture_image))
    texture *= random.uniform(1, 7) / 255 / texture.std().clamp(min=1 / 255)
    texture *= draw_field(1, 3).add(0.7).clamp(0, 1)
    grid = F.affine_grid(torch.eye(2, 3)[None], list(truth.shape), align_corners=False)
    flow = draw_field(2, random.randint(5, 16)) * random.uniform(0, 0.4) * 2 / SOURCE_SIZE
    warped = F.grid_sample(truth, grid + flow.movedim(1, -1), "bicubic", "border", False)
    warped += extract_high_band(warped) * random.uniform(-0.1, 0.3)
    graded = warped.clamp(0, 1) ** random.uniform(0.85, 1.15) * random.uniform(0.92, 1.08)
    color_shift = draw_field(3, random.randint(1, 4)) * random.uniform(0, 0.03)
    return graded + color_shift + texture, truth + texture


def generate_shard(crops: CropSampler, recipe: Recipe, scale: float) -> dict[str, Tensor]:
    """8-bit examples at one `scale`. Below 2 the source is downsampled, as `finish` does."""
    source_size = round(SOURCE_SIZE * max(1, 2 / scale) / 2) * 2
    size = round(source_size * scale)
    padded_size = source_size + JPEG_MARGIN
    weights = recipe.degradation_weights
    degradation_types = random.choices(list(weights), list(weights.values()), k=SHARD_SIZE)
    examples = []
    for degradation_type in degradation_types:
        crop = crops.draw_crop(round(padded_size * scale), recipe.drawing_probability)
        source = degrade_crop(crop, padded_size, degradation_type)
        for axis in (2, 3):
            offset = random.randrange(0, JPEG_MARGIN, 1 if scale % 1 == 0 else 2)
            source = source.narrow(axis, offset, source_size)
            crop = crop.narrow(axis, round(offset * scale), size)
        upscaled, target = recipe.upscaler(crop, source)
        examples.append((upscaled, resize_images(source, (SOURCE_SIZE, SOURCE_SIZE)), target))
    columns = (to_uint8(torch.cat(column)).contiguous() for column in zip(*examples, strict=True))
    shard = dict(zip(("upscaled", "source", "target"), columns, strict=True))
    return {**shard, "is_clean": torch.tensor([name == "clean" for name in degradation_types])}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tile_directory", "example_directory", "photo_model", "anime_model"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    arguments.example_directory.mkdir(parents=True, exist_ok=True)
    crops = CropSampler(arguments.tile_directory)

    def diffuse(truth: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return simulate_diffusion(truth, crops.draw_crop(truth.shape[-1]))

    photo_model, anime_model = (
        wrap_model(load_upscale_model(path))
        for path in (arguments.photo_model, arguments.anime_model)
    )
    recipes = {
        "identity": Recipe(lambda truth, _: (truth, truth), ALL_SCALES, 40, 0.2),
        "diffusion": Recipe(diffuse, ALL_SCALES, 24, 0.1),
        "lanczos": Recipe(interpolate_source, ALL_SCALES, 8, 0.2),
        "mini": Recipe(wrap_model(upscale), ALL_SCALES, 8, 0.2),
        "anime": Recipe(anime_model, (4,), 30, 0.8),
        "photo_subtle": Recipe(photo_model, (4,), 7, 0.25, SUBTLE_DEGRADATION_WEIGHTS),
        "photo": Recipe(photo_model, (4,) * 11 + (8,), 56, 0.08),
    }
    for name, recipe in recipes.items():
        for index, scale in zip(range(recipe.shard_count), itertools.cycle(recipe.scales)):
            path = arguments.example_directory / f"{name}_{index:03}.safetensors"
            if not path.exists():
                random.seed(path.name)
                torch.manual_seed(random.getrandbits(32))
                shard = generate_shard(crops, recipe, scale)
                with atomic_write(path, overwrite=True) as temporary_path:
                    save_file(shard, temporary_path)


if __name__ == "__main__":
    main()
