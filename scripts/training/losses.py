"""The image loss for training through the sampler."""

from __future__ import annotations

import random

import torch
from torch import Tensor
from torch.nn import functional as F

from scripts.training import lpips_vgg
from tfdsr.diffusion.model import SCALE
from tfdsr.image.ops import compute_luma, quantize_to_8bit, resize_images

LOG_MSE_WEIGHT = 0.025
MIN_RMS_ERROR = 0.015  # below it, a crop's log error is nearly constant
GRID_WEIGHT = 4.0
GRID_BLOCK_COUNT = 16


def compute_perceptual_loss(prediction: Tensor, target: Tensor, low_res: Tensor) -> Tensor:
    """LPIPS, plus L1, the log of each crop's luma MSE (as in PSNR) and a grid penalty."""
    prediction = prediction.clamp(0, 1)
    luma_mse = compute_luma(prediction - target).square().mean((1, 2, 3))
    return (
        compute_lpips_loss(prediction, target)
        + F.l1_loss(prediction, target)
        + LOG_MSE_WEIGHT * (luma_mse / MIN_RMS_ERROR**2).log1p().mean()
        + GRID_WEIGHT * compute_grid_penalty(prediction - resize_images(low_res, target.shape[2:]))
    )


def compute_lpips_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """LPIPS of the 8-bit prediction, at a random offset from VGG's pooling grid."""
    quantized = prediction + (quantize_to_8bit(prediction) - prediction).detach()
    top, left = random.randint(0, SCALE), random.randint(0, SCALE)
    side = target.shape[-1] - SCALE
    crops = (images[..., top : top + side, left : left + side] for images in (quantized, target))
    with torch.autocast("cuda", torch.bfloat16, enabled=target.is_cuda):
        return lpips_vgg.compute_distance(*map(lpips_vgg.extract_features, crops)).mean()


def compute_grid_penalty(residual: Tensor) -> Tensor:
    """The amplitude of any pattern with a period of 4 px, which LPIPS would reward as texture."""
    blocks = F.pixel_unshuffle(residual.mean(1, keepdim=True), SCALE)
    pattern = F.avg_pool2d(blocks, GRID_BLOCK_COUNT)
    return (pattern - pattern.mean(1, keepdim=True)).abs().mean()
