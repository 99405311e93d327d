"""TFDSR Reference's files and sampling settings."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from ..diffusion.model import BundledModel, Tiling
from ..enhancement.hlem import HLEM
from ..enhancement.schedule import Schedule
from .codec import decode_to_image
from .denoiser import INPUT_CHANNELS, build_condition, denoise_latent, get_base_latent


class ReferenceModel(BundledModel):
    name = "TFDSR Reference"
    weights_path = Path(__file__).with_name("tfdsr_reference.safetensors")
    apem_path = Path(__file__).with_name("tfdsr_reference_apem.safetensors")
    condition_channels = INPUT_CHANNELS
    hlem = HLEM(low_gain=0.0, high_gain=-0.2)
    schedule = Schedule(phase_until=0.2, low_until=0.5)
    uses_apem_by_default = True
    scheduler = "simple"
    step_count = 10
    tile = Tiling(128, 8)
    min_tile_side = 1  # padding would replicate the noise, which the U-Net takes for structure

    build_condition = staticmethod(build_condition)
    get_initial_latent = staticmethod(get_base_latent)
    denoise = staticmethod(denoise_latent)

    def decode(self, latent: Tensor, low_res: Tensor) -> Tensor:
        return decode_to_image(latent)


REFERENCE = ReferenceModel()
