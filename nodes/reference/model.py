"""TFDSR Reference as a ComfyUI model and VAE."""

from __future__ import annotations

import comfy.model_management
from torch import Tensor

from ...tfdsr import TFDSRError
from ...tfdsr.diffusion.low_res import LowResImages, validate_finite_latent
from ...tfdsr.diffusion.model import LATENT_CHANNELS, SCALE
from ...tfdsr.image.alpha import split_alpha
from ...tfdsr.reference.codec import compute_block_mean_colors, decode_to_image, encode_image
from ...tfdsr.reference.model import REFERENCE
from ..common.bundled_model import BundledBaseModel, BundledLatentFormat
from ..common.bundled_vae import BundledVAE
from ..common.conversion import to_channels_first, to_channels_last


class ReferenceLatentFormat(BundledLatentFormat):
    def __init__(self) -> None:
        # ComfyUI's previews span [-1, 1].
        self.latent_rgb_factors = (2 * compute_block_mean_colors()).tolist()


class TFDSRReference(BundledBaseModel):
    bundled_model = REFERENCE
    latent_format_class = ReferenceLatentFormat


class ReferenceVAE(BundledVAE):
    """Encodes and decodes any image. A latent of `low_res`'s size also gets its alpha channel."""

    def __init__(self, low_res: LowResImages) -> None:
        self._low_res = low_res

    def encode(self, pixels: Tensor) -> Tensor:
        """Like ComfyUI's VAEs, this crops about the center to a multiple of the scale."""
        images = split_alpha(to_channels_first(pixels))[0].cpu()
        if min(images.shape[-2:]) < SCALE:
            raise TFDSRError(
                f"pixels is {images.shape[-1]}x{images.shape[-2]}. Use at least {SCALE}x{SCALE}."
            )
        for axis in (-2, -1):
            excess = images.shape[axis] % SCALE
            images = images.narrow(axis, excess // 2, images.shape[axis] - excess)
        return encode_image(images).to(comfy.model_management.intermediate_device())

    def decode(self, latent: Tensor) -> Tensor:
        if latent.ndim != 4 or latent.shape[1] != LATENT_CHANNELS:
            raise TFDSRError(
                f"This VAE decodes latents with {LATENT_CHANNELS} channels, but got the shape "
                f"{tuple(latent.shape)}. Use the VAE of the model that sampled it."
            )
        validate_finite_latent(latent)
        images = decode_to_image(latent.float().cpu())
        if latent.shape[-2:] == self._low_res.rgb.shape[-2:]:
            images = self._low_res.restore_alpha(images)
        return to_channels_last(images)
