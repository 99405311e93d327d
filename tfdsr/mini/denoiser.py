"""TFDSR Mini's preconditioning: the U-Net's input, and the clean latent from its output."""

from __future__ import annotations

import torch
from torch import Tensor

from ..diffusion.model import LATENT_CHANNELS
from ..diffusion.sampling import Network
from ..diffusion.source_features import compute_local_mean, extract_contrast
from . import codec
from .bilateral_filter import CONTROL_CHANNELS, apply_bilateral_filter

_BANDPASS_GAIN = 10
_BANDPASS_CHROMA_GAIN = 4
_CHROMA_GAIN = 15


def denoise_latent(network: Network, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
    """Predict the clean latent from the noisy latent `x`. `sigma` has shape (batch, 1, 1, 1).

    The U-Net outputs a latent, a correction of the low-resolution image, and the controls of a
    bilateral filter. The change that the filter makes to the corrected image is added to the latent.
    """
    local_contrast = extract_contrast(condition)
    features = torch.cat([condition, _compute_bandpass_features(condition, local_contrast)], dim=1)
    # The square of the usual input scale, so that pure noise barely reaches the network.
    output = network(x / (1 + sigma**2), features).contiguous()
    latent, source_residual, controls = output.split([LATENT_CHANNELS, 3, CONTROL_CHANNELS], dim=1)
    corrected = codec.extract_ycbcr(condition) + source_residual * local_contrast
    filter_delta = apply_bilateral_filter(corrected, controls, local_contrast) - corrected
    latent = latent + codec.upsample_to_latent(filter_delta) / local_contrast
    return codec.gate_by_detail_energy(latent, condition)


def _compute_bandpass_features(condition: Tensor, local_contrast: Tensor) -> Tensor:
    """Amplify two lower octaves of YCbCr and the chroma, which are too weak in the condition."""
    ycbcr = condition[:, :3]
    low_pass_1 = compute_local_mean(ycbcr)
    low_pass_2 = compute_local_mean(low_pass_1, dilation=2)
    low_pass_4 = compute_local_mean(low_pass_2, dilation=4)
    bands = torch.cat([low_pass_1 - low_pass_2, low_pass_2 - low_pass_4], dim=1)
    bands *= _BANDPASS_GAIN / local_contrast
    bands.unflatten(1, (2, 3))[:, :, 1:] *= _BANDPASS_CHROMA_GAIN
    features = torch.cat([bands, _CHROMA_GAIN * ycbcr[:, 1:]], dim=1)
    return features * (1 + features * features / 4).rsqrt()  # a soft clamp to (-2, 2)
