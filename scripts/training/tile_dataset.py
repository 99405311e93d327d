"""Training pairs made on the training device: random crops, and their degraded copies."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from scripts.training.batch_degradation import degrade_batch, draw_bernoulli, draw_uniform
from tfdsr.diffusion.model import SCALE
from tfdsr.image.ops import resize_images

# Each 512 px tile is also kept at two smaller sizes, where its detail is sharper.
TILE_SIZE_PROBABILITIES = {512: 0.6, 384: 0.27, 288: 0.13}
POOL_BATCH_COUNT = 40


def load_tiles(tile_directory: Path, device: torch.device) -> dict[int, Tensor]:
    """Map each tile size to an 8-bit (count, size, size, 3) tensor."""
    with ThreadPoolExecutor(4) as executor:
        arrays = executor.map(
            lambda path: np.array(Image.open(path)), sorted(tile_directory.iterdir())
        )
        tiles = torch.from_numpy(np.stack(list(arrays))).to(device)
    return {
        size: torch.cat(
            [to_uint8(resize_images(to_float(part), (size, size))) for part in tiles.split(8)]
        )
        for size in TILE_SIZE_PROBABILITIES
    }


class PairSampler:
    """Draws batches of (high_res, low_res) RGB pairs. `crop_size` is a multiple of 64, from 128.

    One resize factor serves each newly degraded batch, so batches are drawn from a shuffled pool.
    """

    def __init__(self, tiles: dict[int, Tensor], batch_size: int, crop_size: int) -> None:
        self._tiles = {size: batch for size, batch in tiles.items() if size >= crop_size}
        self._batch_size = batch_size
        self._crop_size = crop_size
        self._device = next(iter(tiles.values())).device
        self._high_res, self._low_res = (
            torch.empty(
                POOL_BATCH_COUNT, batch_size, size, size, 3, dtype=torch.uint8, device=self._device
            )
            for size in (crop_size, crop_size // SCALE)
        )
        self._write_index = 0
        for _ in range(POOL_BATCH_COUNT):
            self._replace_oldest_batch()

    def draw_batch(self) -> tuple[Tensor, Tensor]:
        self._replace_oldest_batch()
        pool_size = POOL_BATCH_COUNT * self._batch_size
        indices = torch.randint(pool_size, (self._batch_size,), device=self._device)
        high_res = to_float(self._high_res.flatten(0, 1)[indices])
        return high_res, to_float(self._low_res.flatten(0, 1)[indices])

    def _replace_oldest_batch(self) -> None:
        high_res = augment_colors(self._draw_crops())
        self._high_res[self._write_index] = to_uint8(high_res)
        self._low_res[self._write_index] = to_uint8(degrade_batch(high_res))
        self._write_index = (self._write_index + 1) % POOL_BATCH_COUNT

    def _draw_crops(self) -> Tensor:
        """Crops at random offsets, with random flips and transposition."""
        count, device = self._batch_size, self._device
        weights = [TILE_SIZE_PROBABILITIES[size] for size in self._tiles]
        (tiles,) = random.choices(list(self._tiles.values()), weights)
        offsets = torch.randint(tiles.shape[1] - self._crop_size + 1, (2, count, 1), device=device)
        ramp = torch.arange(self._crop_size, device=device)
        is_flipped = torch.rand(2, count, 1, device=device) < 0.5
        y, x = offsets + torch.where(is_flipped, ramp.flip(0), ramp)
        tile_indices = torch.randint(len(tiles), (count, 1, 1), device=device)
        crops = tiles[tile_indices, y[:, :, None], x[:, None]]
        return to_float(crops.transpose(1, 2) if random.random() < 0.5 else crops)


def iterate_batches(
    tiles: dict[int, Tensor], crop_sizes: Sequence[int], batch_pixels: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (high_res, low_res) batches of about `batch_pixels`, cycling through `crop_sizes`.

    Group norm's statistics and APEM's spectrum depend on the size, so training needs several.
    """
    samplers = {
        size: PairSampler(tiles, max(1, batch_pixels // size**2), size) for size in set(crop_sizes)
    }
    for size in itertools.cycle(crop_sizes):
        yield samplers[size].draw_batch()


def augment_colors(images: Tensor) -> Tensor:
    """Random gamma, exposure, channel order, desaturation and tint."""
    images = images ** draw_uniform(images, 0.75, 1.3) * draw_uniform(images, 0.85, 1.12)
    if random.random() < 0.15:
        images = images.roll(random.choice([1, 2]), dims=1)
    is_gray = draw_bernoulli(images, 0.1)
    images = torch.where(is_gray, images.mean(1, keepdim=True), images)
    tint = images.new_empty(len(images), 3, 1, 1).uniform_(0.93, 1.07)
    return (images * torch.where(is_gray & draw_bernoulli(images, 0.7), 1, tint)).clamp(0, 1)


def to_float(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).contiguous() / 255


def to_uint8(images: Tensor) -> Tensor:
    return (images * 255).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
