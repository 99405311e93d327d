"""TFDSR Mini's latent: the residual between an image and the bicubic upscale of its source.

The residual is stored as YCbCr 4:2:0, and each 4x4 block becomes the 24 channels of one latent
pixel. It is divided by the source's local contrast, so the network's errors are attenuated in
smooth areas such as skies and skin.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ..diffusion.model import LATENT_CHANNELS, SCALE
from ..diffusion.source_features import (
    HIGH_PASS_GAIN,
    compute_local_contrast,
    compute_local_mean,
    upsample_bicubic,
)
from ..image.ops import resize_images
from ..image.ycbcr import RGB_TO_YCBCR, mix_channels
from ..torch_utils import CPU, cache_constant_tensors

LUMA_CHANNELS = SCALE**2

_LUMA_GAIN = 10.0
_CHROMA_GAIN = 20.0
_RGB_TO_LATENT = torch.tensor([[_LUMA_GAIN], [_CHROMA_GAIN], [_CHROMA_GAIN]]) * RGB_TO_YCBCR
_LATENT_TO_RGB = _RGB_TO_LATENT.inverse()
_YCBCR_TO_RGB = RGB_TO_YCBCR.inverse()
_FLAT_ENERGY = (HIGH_PASS_GAIN * 0.1 / 255) ** 2  # of detail with an amplitude of 0.1 / 255
_CHUNK_PIXELS = 2**17  # latent pixels decoded at a time, which avoids large temporary tensors
_HALO_ROWS = 4  # the latent rows on either side that a decoded pixel depends on


def encode_image(images: Tensor, low_res: Tensor) -> Tensor:
    """The latent of RGB `images` that are four times the size of `low_res`."""
    residual = mix_channels(images - upsample_bicubic(low_res), _RGB_TO_LATENT)
    luma = F.pixel_unshuffle(residual[:, :1], SCALE)
    chroma = F.pixel_unshuffle(F.avg_pool2d(residual[:, 1:], 2), SCALE // 2)
    return torch.cat([luma, chroma], dim=1) / compute_local_contrast(low_res)


def decode_latent(latent: Tensor, low_res: Tensor) -> Tensor:
    """The RGB image in [0, 1] that `latent` represents. Large ones are decoded in row chunks."""
    height, width = latent.shape[-2:]
    row_count = max(8 * _HALO_ROWS, _CHUNK_PIXELS // (len(latent) * width))
    if height <= row_count:
        return _decode_chunk(latent, low_res)
    images = low_res.new_empty(len(latent), 3, height * SCALE, width * SCALE)
    for top in range(0, height, row_count):
        top_halo = min(top, _HALO_ROWS)
        padded_rows = slice(top - top_halo, top + row_count + _HALO_ROWS)
        chunk = _decode_chunk(latent[:, :, padded_rows], low_res[:, :, padded_rows])
        chunk = chunk[:, :, top_halo * SCALE : (top_halo + row_count) * SCALE]
        images[:, :, top * SCALE : (top + row_count) * SCALE] = chunk
    return images


def _decode_chunk(latent: Tensor, low_res: Tensor) -> Tensor:
    local_contrast = compute_local_contrast(low_res)
    luma = F.pixel_shuffle(latent[:, :LUMA_CHANNELS] * local_contrast, SCALE)
    chroma = F.pixel_shuffle(latent[:, LUMA_CHANNELS:] * local_contrast, SCALE // 2)
    images = upsample_bicubic(low_res).expand(len(latent), -1, -1, -1).contiguous()
    for plane, weights in zip((luma, *chroma.split(1, dim=1)), _LATENT_TO_RGB.T, strict=True):
        upsampled = resize_images(plane, images.shape[-2:])
        images.addcmul_(upsampled, weights.to(images).view(1, 3, 1, 1))
    return images.clamp_(0, 1)


def extract_low_res(condition: Tensor) -> Tensor:
    """The RGB image from which `condition` was built."""
    return mix_channels(condition[:, :3] / 2, _YCBCR_TO_RGB) + 0.5


def extract_ycbcr(condition: Tensor) -> Tensor:
    """The low-resolution YCbCr, centered on mid-gray and scaled by the latent's gains."""
    return torch.cat([condition[:, :1] * _LUMA_GAIN, condition[:, 1:3] * _CHROMA_GAIN], dim=1) / 2


def upsample_to_latent(ycbcr: Tensor) -> Tensor:
    """Bicubic upsampling into the latent's blocks, as a convolution, which every device has."""
    return F.conv2d(F.pad(ycbcr, [2] * 4, mode="replicate"), _get_bicubic_kernel(ycbcr.device))


def gate_by_detail_energy(latent: Tensor, condition: Tensor) -> Tensor:
    """Suppress the residual where the source is flat, and its chroma where the source's is."""
    energy = compute_local_mean(compute_local_mean(condition[:, 3:6].square()))
    total_energy = energy.sum(1, keepdim=True)
    chroma_energy = energy[:, 1:].sum(1, keepdim=True)
    luma, chroma = latent.split([LUMA_CHANNELS, LATENT_CHANNELS - LUMA_CHANNELS], dim=1)
    luma = luma * (total_energy / (total_energy + _FLAT_ENERGY))
    chroma = chroma * (chroma_energy / (chroma_energy + _FLAT_ENERGY))
    return torch.cat([luma, chroma], dim=1)


@cache_constant_tensors
def _get_bicubic_kernel(device: torch.device) -> Tensor:
    """The (24, 3, 5, 5) impulse response of bicubic upsampling followed by `pixel_unshuffle`."""
    impulses = F.pad(torch.eye(3, device=CPU)[..., None, None], [4] * 4)
    responses = [
        F.pixel_unshuffle(resize_images(planes, (9 * scale, 9 * scale)), scale)
        for planes, scale in ((impulses[:, :1], SCALE), (impulses[:, 1:], SCALE // 2))
    ]
    kernel = torch.cat(responses, dim=1)[..., 2:7, 2:7].flip(2, 3).transpose(0, 1)
    return kernel.contiguous().to(device)
