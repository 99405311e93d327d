"""A linear image latent of about unit variance: the whitened block DCT of YCbCr 4:2:0.

Each 4x4 pixel block becomes one latent pixel, with 16 luma, 4 Cb and 4 Cr coefficients.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..diffusion.model import LATENT_CHANNELS, SCALE
from ..image.ycbcr import mix_channels, rgb_to_ycbcr, ycbcr_to_rgb
from ..torch_utils import CPU, cache_constant_tensors

LUMA_CHANNELS = 16
DC_CHANNELS = (0, 16, 20)  # the block means of Y, Cb and Cr
# The standard deviation of each DCT coefficient in photographs.
_LUMA_STD = (
    *(1.13, 0.104, 0.053, 0.031),
    *(0.104, 0.058, 0.038, 0.024),
    *(0.053, 0.038, 0.029, 0.019),
    *(0.031, 0.024, 0.019, 0.014),
)
_CHROMA_STD = (0.18, 0.01, 0.01, 0.004)
COEFFICIENT_STD = _LUMA_STD + _CHROMA_STD + _CHROMA_STD


def encode_image(images: Tensor) -> Tensor:
    """Map (batch, 3, 4 * height, 4 * width) RGB in [0, 1] to a (batch, 24, height, width) latent."""
    ycbcr = rgb_to_ycbcr(images - 0.5)
    luma_blocks = F.pixel_unshuffle(ycbcr[:, :1], SCALE)
    chroma_blocks = F.pixel_unshuffle(F.avg_pool2d(ycbcr[:, 1:], 2), SCALE // 2)
    forward, _ = _get_latent_matrices(images.device)
    return mix_channels(torch.cat([luma_blocks, chroma_blocks], dim=1), forward)


def decode_latent(latent: Tensor) -> Tensor:
    """The inverse of `encode_image`, up to chroma subsampling. The result is not clamped."""
    _, inverse = _get_latent_matrices(latent.device)
    blocks = mix_channels(latent, inverse)
    luma = F.pixel_shuffle(blocks[:, :LUMA_CHANNELS], SCALE)
    chroma = F.pixel_shuffle(blocks[:, LUMA_CHANNELS:], SCALE // 2)
    chroma = F.interpolate(chroma, scale_factor=2, mode="bicubic")
    return ycbcr_to_rgb(torch.cat([luma, chroma], dim=1)).add_(0.5)


def decode_to_image(latent: Tensor) -> Tensor:
    """`decode_latent`, clamped to [0, 1]."""
    return decode_latent(latent).clamp_(0, 1)


def compute_block_mean_colors() -> Tensor:
    """The (24, 3) change in a block's mean RGB for a unit change in each latent channel."""
    unit_latents = torch.eye(LATENT_CHANNELS)[..., None, None]
    return decode_latent(unit_latents).mean((2, 3)) - 0.5


def build_dct_matrix(size: int) -> Tensor:
    """The orthonormal DCT-II, with one basis vector in each row."""
    index = torch.arange(size, device=CPU)
    return F.normalize(torch.cos((2 * index + 1) * index[:, None] * math.pi / (2 * size)))


def build_block_transform() -> Tensor:
    """The orthonormal (24, 24) matrix from a block's Y, Cb and Cr samples to their coefficients."""
    luma, chroma = (torch.kron(dct, dct) for dct in map(build_dct_matrix, (SCALE, SCALE // 2)))
    transform: Tensor = torch.block_diag(luma, chroma, chroma)
    return transform


@cache_constant_tensors
def _get_latent_matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    std = torch.tensor(COEFFICIENT_STD, device=CPU)
    forward = build_block_transform() / std[:, None]
    return forward.to(device), forward.inverse().to(device)
