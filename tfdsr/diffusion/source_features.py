"""The features of the low-resolution image that condition a bundled model's U-Net."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.ops import resize_images
from ..image.ycbcr import RGB_TO_YCBCR, mix_channels
from .model import SCALE

FEATURE_CHANNELS = 10
HIGH_PASS_GAIN = 20
_MIN_CONTRAST = 0.1


def upsample_bicubic(low_res: Tensor) -> Tensor:
    """The x4 image to which a bundled model adds its detail."""
    return resize_images(low_res, [side * SCALE for side in low_res.shape[-2:]])


def compute_source_features(low_res: Tensor) -> Tensor:
    """Ten channels: YCbCr, its high-pass, that over the local contrast, and the log contrast."""
    ycbcr = mix_channels(low_res - 0.5, RGB_TO_YCBCR)
    high_pass = _compute_high_pass(low_res)
    local_contrast = compute_local_contrast(low_res)
    features = [ycbcr * 2, high_pass, high_pass / local_contrast, local_contrast.log() + 1]
    return torch.cat(features, dim=1)


def compute_local_contrast(low_res: Tensor) -> Tensor:
    """The local RMS of the high-pass image: about 1 on edges, and 0.1 in flat areas."""
    energy = _compute_high_pass(low_res).square().sum(1, keepdim=True)
    return (compute_local_mean(compute_local_mean(energy)) + _MIN_CONTRAST**2).sqrt()


def extract_contrast(features: Tensor) -> Tensor:
    """The local contrast, from a tensor whose last channels are `compute_source_features`'s."""
    return (features[:, -1:] - 1).exp()


def compute_local_mean(images: Tensor, dilation: int = 1) -> Tensor:
    """A dilated 3x3 box filter with replicated edges. Slicing is faster than pooling."""
    padded = F.pad(images, [dilation] * 4, mode="replicate")
    first, middle, last = (
        slice(-2 * dilation),
        slice(dilation, -dilation),
        slice(2 * dilation, None),
    )
    rows = padded[..., first, :] + padded[..., middle, :] + padded[..., last, :]
    return (rows[..., first] + rows[..., middle]).add_(rows[..., last]).div_(9)


def _compute_high_pass(low_res: Tensor) -> Tensor:
    return mix_channels(low_res - compute_local_mean(low_res), RGB_TO_YCBCR * HIGH_PASS_GAIN)
