"""Upscale with a bundled model, without ComfyUI."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace

import torch
from torch import Tensor

from .diffusion.low_res import LowResImages, validate_finite_latent
from .diffusion.model import LATENT_CHANNELS, BundledModel
from .diffusion.noise_schedule import get_timesteps
from .diffusion.precision import should_use_bf16
from .diffusion.sampling import Network, sample_euler
from .diffusion.unet import load_unet
from .enhancement.apem_io import load_apem
from .enhancement.enhancer import Enhancer
from .errors import TFDSRError
from .image.tiling import TileSlices, apply_tiled, get_tile_slices
from .mini.model import MINI
from .progress import ProgressCallback, ignore_progress
from .reference.model import REFERENCE

BUNDLED_MODELS: dict[str, BundledModel] = {"mini": MINI, "reference": REFERENCE}

# Created outside inference mode, so that an APEM can later be trained through the cached U-Net.
_get_unet = functools.cache(torch.inference_mode(False)(load_unet))


@torch.no_grad()
def upscale(
    images: Tensor,
    enhancer: Enhancer | None = None,
    seed: int = 0,
    steps: int | None = None,
    on_progress: ProgressCallback | None = None,
    *,
    model: str = "mini",
) -> Tensor:
    """Upscale by a factor of 4 with a bundled model.

    Args:
        images: Shape (batch, 1, 3 or 4, height, width), in [0, 1], with up to 4096x3072 pixels
            each. The U-Net runs on their device.
        enhancer: The patch. Default: the model's tuned one.
        seed: In [0, 2**64). Default: 0. All images get the same noise, so that video frames do
            not flicker.
        steps: The number of Euler steps, at least 1. Default: the model's own.
        on_progress: Called with each increment of progress; the increments sum to 1.
        model: "mini" (the default) or "reference".

    Returns:
        RGB or RGBA images of shape (batch, 3 or 4, 4 * height, 4 * width), on the CPU.
    """
    if model not in BUNDLED_MODELS:
        raise TFDSRError(f"model must be one of {', '.join(BUNDLED_MODELS)}, got {model!r}.")
    if steps is not None and steps < 1:
        raise TFDSRError(f"steps must be >= 1, got {steps}.")
    if not 0 <= seed < 2**64:
        raise TFDSRError(f"seed must be in [0, 2**64), got {seed}.")
    bundled_model = BUNDLED_MODELS[model]
    low_res = LowResImages(images)
    latent = sample_latent(
        bundled_model,
        bundled_model.build_condition(low_res.rgb),
        enhancer or create_tuned_enhancer(bundled_model),
        seed=seed,
        step_count=steps or bundled_model.step_count,
        device=images.device,
        on_progress=on_progress or ignore_progress,
        use_bf16=should_use_bf16(images),
    )
    validate_finite_latent(latent)
    return low_res.restore_alpha(bundled_model.decode(latent.cpu(), low_res.rgb))


def create_tuned_enhancer(model: BundledModel) -> Enhancer:
    apem = load_apem(model.apem_path) if model.uses_apem_by_default else None
    return Enhancer(hlem=model.hlem, schedule=model.schedule, apem=apem)


def sample_latent(
    model: BundledModel,
    condition: Tensor,
    enhancer: Enhancer,
    *,
    seed: int,
    step_count: int,
    device: torch.device,
    on_progress: ProgressCallback,
    use_bf16: bool,
) -> Tensor:
    """Sample region by region. Only one region of `condition` is on `device` at a time."""
    unet = _get_unet(model.weights_path, device)
    if enhancer.apem is not None:
        enhancer.apem.validate_layout(unet.config.skip_layout)
        enhancer = replace(enhancer, apem=copy.deepcopy(enhancer.apem).to(device))
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(1, LATENT_CHANNELS, *condition.shape[-2:], generator=generator)
    noise = noise.expand(len(condition), -1, -1, -1)
    region_count = len(get_tile_slices(noise, model.region.side, model.region.overlap))

    def denoise(network: Network, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        return model.denoise_in_tiles(lambda _: network, x, sigma, condition)

    def sample_region(region: TileSlices) -> Tensor:
        region_condition = condition[region].to(device)
        return sample_euler(
            unet,
            denoise,
            latent=model.get_initial_latent(region_condition),
            noise=noise[region].to(device),
            condition=region_condition,
            timesteps=get_timesteps(model.scheduler, step_count),
            enhancer=enhancer,
            on_progress=lambda increment: on_progress(increment / region_count),
            use_bf16=use_bf16,
        )

    return apply_tiled(sample_region, noise, model.region.side, model.region.overlap)
