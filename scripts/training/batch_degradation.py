"""Random degradations of a whole batch, in tensor operations that run on the training device."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from tfdsr.diffusion.model import SCALE
from tfdsr.image.ops import resize_images
from tfdsr.image.ycbcr import rgb_to_ycbcr, ycbcr_to_rgb
from tfdsr.reference.codec import build_dct_matrix
from tfdsr.torch_utils import cache_constant_tensors

# The luma and chroma quantization tables of ITU-T T.81, Annex K.
_JPEG_TABLES = (
    """16 11 10 16 24 40 51 61 12 12 14 19 26 58 60 55 14 13 16 24 40 57 69 56
    14 17 22 29 51 87 80 62 18 22 37 56 68 109 103 77 24 35 55 64 81 104 113 92
    49 64 78 87 103 121 120 101 72 92 95 98 112 100 103 99""",
    "17 18 24 47 99 99 99 99 18 21 26 66 99 99 99 99 24 26 56 99 99 99 99 99 47 66" + " 99" * 38,
)
_FILTER_PADDING = 16


def degrade_batch(images: Tensor) -> Tensor:
    """Quarter-size copies of square RGB `images`, whose side must be a multiple of 64."""
    (degrade,) = random.choices(
        [downsample_images, simulate_camera, degrade_in_two_rounds], weights=[0.25, 0.42, 0.33]
    )
    return degrade(images)


def downsample_images(images: Tensor) -> Tensor:
    mode = random.choice(["bicubic"] * 6 + ["area", "bilinear"])
    return resize_images(images, [images.shape[-1] // SCALE] * 2, mode)


def simulate_camera(images: Tensor) -> Tensor:
    """Occasional blur, then sensor noise and JPEG compression at the low resolution."""
    low_res = downsample_images(blur_images(images, 0.5, 3.0, probability=0.15))
    mild_std = draw_uniform(images, 1, 9)
    heavy_std = 30 * draw_uniform(images, 0, 1) ** 2.2
    noise_std = torch.where(draw_bernoulli(images, 0.45), mild_std, heavy_std)
    noise_std = torch.where(draw_bernoulli(images, 0.8), noise_std, 0)
    low_res = low_res + draw_noise(low_res, random.choice([1, 1, 1, 1.4, 2])) * noise_std / 255
    compressed = simulate_jpeg(low_res, 98 - 70 * draw_uniform(images, 0, 1) ** 1.5)
    return torch.where(draw_bernoulli(images, 0.8), compressed, low_res)


def degrade_in_two_rounds(images: Tensor) -> Tensor:
    """Real-ESRGAN's two rounds, with the ranges that the TFDSR authors used."""
    side = images.shape[-1]
    output_size = [side // SCALE] * 2
    images = blur_images(images, 0.2, 3.0, probability=1)
    images = _resize_and_add_noise(images, side * random.uniform(0.3, 1.2), max_noise_std=15)
    images = simulate_jpeg(images, draw_uniform(images, 60, 98))
    images = blur_images(images, 0.2, 1.5, probability=0.5)
    images = _resize_and_add_noise(
        images, side / SCALE * random.uniform(0.6, 1.2), max_noise_std=12
    )
    quality = draw_uniform(images, 60, 98)
    if random.random() < 0.5:
        return simulate_jpeg(apply_sinc_filter(resize_images(images, output_size)), quality)
    return apply_sinc_filter(resize_images(simulate_jpeg(images, quality), output_size))


def _resize_and_add_noise(images: Tensor, side: float, max_noise_std: float) -> Tensor:
    size = [max(32, round(side / 16) * 16)] * 2  # JPEG needs complete 16 px macroblocks
    images = resize_images(images, size, random.choice(["bicubic", "bilinear", "area"])).clamp(0, 1)
    signal_factor = torch.where(draw_bernoulli(images, 0.5), 1.4 * images.sqrt(), 1)  # shot noise
    noise_std = draw_uniform(images, 1, max_noise_std) * signal_factor
    return images + draw_noise(images, 1) * noise_std / 255


def draw_uniform(batch: Tensor, low: float, high: float) -> Tensor:
    """One value for each item of `batch`, with shape (batch, 1, 1, 1)."""
    return torch.empty(len(batch), 1, 1, 1, device=batch.device).uniform_(low, high)


def draw_bernoulli(batch: Tensor, probability: float) -> Tensor:
    return draw_uniform(batch, 0, 1) < probability


def draw_noise(images: Tensor, correlation_length: float) -> Tensor:
    """Gaussian noise shaped like `images`, which is gray in 40% of them."""
    side = round(images.shape[-1] / correlation_length)
    noise = resize_images(
        torch.randn(len(images), 3, side, side, device=images.device), images.shape[2:]
    )
    return torch.where(draw_bernoulli(images, 0.4), noise[:, :1], noise)


def blur_images(images: Tensor, min_sigma: float, max_sigma: float, probability: float) -> Tensor:
    """An isotropic or a rotated anisotropic Gaussian blur of each image, with `probability`."""
    sigma_u = draw_uniform(images, min_sigma, max_sigma)
    sigma_v = draw_uniform(images, min_sigma, max_sigma)
    sigma_v = torch.where(draw_bernoulli(images, 0.65), sigma_u, sigma_v)
    angle = draw_uniform(images, 0, math.pi)
    is_blurred = draw_bernoulli(images, probability)

    def compute_response(fy: Tensor, fx: Tensor) -> Tensor:
        u = fx * angle.cos() + fy * angle.sin()
        v = fy * angle.cos() - fx * angle.sin()
        response = (-2 * math.pi**2 * ((u * sigma_u) ** 2 + (v * sigma_v) ** 2)).exp()
        return torch.where(is_blurred, response, 1)

    return _apply_frequency_response(images, compute_response)


def apply_sinc_filter(images: Tensor) -> Tensor:
    """A nearly ideal low-pass filter, which causes ringing, on 70% of the images."""
    cutoff = torch.where(draw_bernoulli(images, 0.7), draw_uniform(images, 1 / 6, 0.5), 1.0)
    return _apply_frequency_response(
        images, lambda fy, fx: ((cutoff - fy.hypot(fx)) * 50).sigmoid()
    )


def _apply_frequency_response(
    images: Tensor, compute_response: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    padded = F.pad(images, [_FILTER_PADDING] * 4, mode="reflect")
    side = padded.shape[-1]
    fy = torch.fft.fftfreq(side, device=images.device)[:, None]
    fx = torch.fft.rfftfreq(side, device=images.device)
    filtered = torch.fft.irfft2(torch.fft.rfft2(padded) * compute_response(fy, fx), (side, side))
    return F.pad(filtered, [-_FILTER_PADDING] * 4)


def simulate_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """JPEG quantization at a `quality` from 1 to 100 for each image, mostly with 4:2:0 chroma."""
    dct, tables = _get_jpeg_constants(images.device)
    table_scale = torch.where(quality < 50, 50 / quality, 2 - quality / 50)[..., None, None]

    def quantize_planes(planes: Tensor, table: Tensor) -> Tensor:
        step = (table * table_scale).round().clamp(1, 255)
        coefficients = dct @ planes.unfold(2, 8, 8).unfold(3, 8, 8) @ dct.T
        blocks = dct.T @ ((coefficients / step).round() * step) @ dct
        return blocks.transpose(3, 4).reshape(planes.shape)

    luma, chroma = rgb_to_ycbcr((images.clamp(0, 1) * 255).round() - 128).split([1, 2], dim=1)
    if random.random() < 0.85:
        chroma = F.avg_pool2d(chroma, 2)
    chroma = F.interpolate(quantize_planes(chroma, tables[1]), images.shape[2:], mode="bilinear")
    ycbcr = torch.cat([quantize_planes(luma, tables[0]), chroma], dim=1)
    return ((ycbcr_to_rgb(ycbcr) + 128) / 255).clamp(0, 1)


@cache_constant_tensors
def _get_jpeg_constants(device: torch.device) -> tuple[Tensor, Tensor]:
    tables = torch.tensor([list(map(float, table.split())) for table in _JPEG_TABLES])
    return build_dct_matrix(8).to(device), tables.view(2, 8, 8).to(device)
