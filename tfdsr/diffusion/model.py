"""What a sampler needs to know about a bundled x4 upscaling model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from ..enhancement.hlem import HLEM
from ..enhancement.schedule import Schedule
from ..image.tiling import TileSlices, apply_tiled
from .sampling import Network

SCALE = 4
LATENT_CHANNELS = 24


class Tiling(NamedTuple):
    """The maximum side of a tile and the minimum overlap of two, in latent pixels."""

    side: int
    overlap: int


class BundledModel(ABC):
    """A conditional diffusion model whose latent has the low-resolution image's height and width."""

    name: str
    weights_path: Path
    apem_path: Path
    condition_channels: int
    hlem: HLEM  # the gains that scored best on the tuning images
    schedule = Schedule()  # the Analyzer's median splits, if it finds any
    uses_apem_by_default: bool
    scheduler: str
    step_count: int
    # Each step runs the U-Net tile by tile. Smaller inputs are padded to `min_tile_side`.
    tile: Tiling
    min_tile_side: int
    # A sampler holds several copies of the latent, so a whole run is also split into regions.
    region = Tiling(1024, 16)

    @abstractmethod
    def build_condition(self, low_res: Tensor) -> Tensor:
        """The conditioning for (batch, 3, height, width) RGB in [0, 1], at the same size."""

    @abstractmethod
    def get_initial_latent(self, condition: Tensor) -> Tensor:
        """The latent of the bicubic upscale, to which a sampler adds its noise."""

    @abstractmethod
    def denoise(self, network: Network, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        """Predict the clean latent of one tile. `sigma` has shape (batch, 1, 1, 1)."""

    @abstractmethod
    def decode(self, latent: Tensor, low_res: Tensor) -> Tensor:
        """The RGB image in [0, 1] that `latent` represents."""

    @property
    def ksampler_settings(self) -> dict[str, int | float | str]:
        return {
            "steps": self.step_count,
            "cfg": 1.0,
            "sampler_name": "euler",
            "scheduler": self.scheduler,
        }

    def denoise_in_tiles(
        self, get_network: Callable[[Tensor], Network], x: Tensor, sigma: Tensor, condition: Tensor
    ) -> Tensor:
        """`denoise` at any size. `get_network` receives the sigmas of each tile's samples."""

        def denoise_tile(tile: TileSlices) -> Tensor:
            height, width = x[tile].shape[-2:]
            tile_sigma = sigma[tile[0]]
            denoised = self.denoise(
                get_network(tile_sigma),
                self._pad_tile(x[tile].float()),
                tile_sigma.float(),
                self._pad_tile(condition[tile].float()),
            )
            return denoised[..., :height, :width]

        return apply_tiled(denoise_tile, x, self.tile.side, self.tile.overlap)

    def _pad_tile(self, tile: Tensor) -> Tensor:
        bottom, right = (max(0, self.min_tile_side - side) for side in tile.shape[-2:])
        return F.pad(tile, [0, right, 0, bottom], mode="replicate") if bottom or right else tile
