"""TFDSR Reference's conditioning and preconditioning.

The U-Net models the residual between an image's latent and the base latent, which is that of the
bicubic upscale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..diffusion.model import LATENT_CHANNELS
from ..diffusion.sampling import Network
from ..diffusion.source_features import (
    FEATURE_CHANNELS,
    compute_source_features,
    extract_contrast,
    upsample_bicubic,
)
from ..torch_utils import cache_constant_tensors
from .codec import DC_CHANNELS, encode_image

INPUT_CHANNELS = LATENT_CHANNELS + FEATURE_CHANNELS
OUTPUT_CHANNELS = 2 * LATENT_CHANNELS
_DC_RESIDUAL_STD = 0.1  # the low-resolution image nearly determines the block means


def build_condition(low_res: Tensor) -> Tensor:
    """Map (batch, 3, height, width) RGB in [0, 1] to a (batch, 34, height, width) condition.

    Its channels are the base latent (24) and the source features (10).
    """
    base = encode_image(upsample_bicubic(low_res))
    return torch.cat([base, compute_source_features(low_res)], dim=1)


def get_base_latent(condition: Tensor) -> Tensor:
    return condition[:, :LATENT_CHANNELS]


def denoise_latent(network: Network, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
    """Predict the clean latent from the noisy latent `x`. `sigma` has shape (batch, 1, 1, 1).

    This is EDM preconditioning (Karras et al., 2022) of the residual. Its expected standard
    deviation follows the source's local contrast, and the U-Net adds an offset to the logit of the
    skip scale.
    """
    base, features = condition.split([LATENT_CHANNELS, FEATURE_CHANNELS], dim=1)
    residual = x - base
    residual_std = get_channel_std(x.device) * extract_contrast(features)
    input_scale = (residual_std**2 + sigma**2).rsqrt()
    output, skip_logit = network(residual * input_scale, features).chunk(2, dim=1)
    skip_scale = (skip_logit + 2 * (residual_std / sigma).log()).sigmoid()
    output_scale = sigma * residual_std * input_scale
    denoised: Tensor = base + residual * skip_scale - output * output_scale
    return denoised


@cache_constant_tensors
def get_channel_std(device: torch.device) -> Tensor:
    """The residual's standard deviation at a local contrast of 1, with shape (1, 24, 1, 1)."""
    std = torch.ones(1, LATENT_CHANNELS, 1, 1, device=device)
    for channel in DC_CHANNELS:
        std[:, channel] = _DC_RESIDUAL_STD
    return std
