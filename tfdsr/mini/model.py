"""TFDSR Mini's files and sampling settings."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from ..diffusion.model import LATENT_CHANNELS, BundledModel, Tiling
from ..diffusion.source_features import compute_source_features
from ..enhancement.hlem import HLEM
from .codec import decode_latent
from .denoiser import denoise_latent


class MiniModel(BundledModel):
    name = "TFDSR Mini"
    weights_path = Path(__file__).with_name("tfdsr_mini.safetensors")
    apem_path = Path(__file__).with_name("tfdsr_mini_apem.safetensors")
    condition_channels = 10
    hlem = HLEM(low_gain=-0.4, high_gain=0.0, cutoff=0.1, mask="radial")
    uses_apem_by_default = False  # it is for very noisy images
    scheduler = "normal"
    step_count = 2
    tile = Tiling(224, 8)
    min_tile_side = 24  # the smallest size in training

    build_condition = staticmethod(compute_source_features)
    denoise = staticmethod(denoise_latent)
    decode = staticmethod(decode_latent)

    def get_initial_latent(self, condition: Tensor) -> Tensor:
        batch, _, height, width = condition.shape
        zero = torch.zeros((), device=condition.device)
        return zero.expand(batch, LATENT_CHANNELS, height, width)


MINI = MiniModel()
