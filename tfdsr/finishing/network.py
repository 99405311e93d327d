"""The network that weighs each band at each source pixel, for luma and chroma separately."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..image.filters import blur_binomial
from ..image.ops import resize_images
from ..image.ycbcr import rgb_to_ycbcr, ycbcr_to_rgb

_WIDTH, _INNER_WIDTH, _CONTEXT_WIDTH = 32, 48, 16
_CONTEXT_RADIUS = 7  # at half the source's resolution
_FEATURE_COUNT = 32
_MIN_CONTRAST = 2 / 255
_MAX_TONE_ERROR = 8 / 255  # a larger low-band residual is a color shift, not the source's error
_GATE_RMS = 0.8 / 255  # 8-bit rounding alone leaves a residual of 0.3 / 255
_UNIFORM_RMS = 0.03 / 255  # a residual that varies less than this is a color shift too
_PRE_EMPHASIS = 0.9  # upsampling attenuates the highest octave, so that a weight of 1 needs this
_INITIAL_WEIGHTS = (1.0, 0.8, 0.6, 0.4)  # of the residual's bands, from the lowest
# Luma weights, chroma weights, chroma offsets, middle band terms, luma offsets and top band gains.
_OUTPUT_COUNTS = (4, 4, 2, 5, 4, 4)


class _Signals(NamedTuple):
    """The terms that the predicted weights multiply, and the features that they are predicted from."""

    features: Tensor
    color_shift: Tensor  # always corrected
    residual_bands: list[Tensor]
    gate: Tensor  # near 0 where the image already matches the source
    middle_band: Tensor
    middle_gradients: Tensor
    luma_contrast: Tensor
    chroma_contrast: Tensor


class FinishNetwork(nn.Module):
    """A two-level U-Net at the source's resolution.

    Each chroma term is proportional to the inputs' chroma, so a gray image stays gray.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(_FEATURE_COUNT, _WIDTH, 3, padding=1)
        self.encoder = _ResidualBlock(_WIDTH)
        self.down = nn.Conv2d(_WIDTH, _INNER_WIDTH, 2, stride=2)
        self.before_context = _ResidualBlock(_INNER_WIDTH)
        self.squeeze = nn.Conv2d(_INNER_WIDTH, _CONTEXT_WIDTH, 1)
        self.excite = nn.Conv2d(_CONTEXT_WIDTH, _INNER_WIDTH, 1)
        self.after_context = _ResidualBlock(_INNER_WIDTH)
        self.up = nn.Conv2d(_INNER_WIDTH, _WIDTH, 1)
        self.decoder = _ResidualBlock(_WIDTH)
        self.head = nn.Conv2d(_WIDTH, sum(_OUTPUT_COUNTS), 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self,
        source: Tensor,
        low: Tensor,
        middle: Tensor,
        top_energy: Tensor,
        *,
        is_clean: bool = False,
    ) -> Tensor:
        """Return the correction for `correct_rows`, from RGB `source` and the fields of `Bands`.

        With `is_clean`, no band of `source - low` gets a weight below 1.
        """
        source, low, middle_ycbcr = map(rgb_to_ycbcr, (source, low, middle))
        signals = _compute_signals(source, low, middle_ycbcr, top_energy)
        outputs = self._predict(signals.features)
        luma_weights, chroma_weights = outputs[:, :4], outputs[:, 4:8]
        gated_outputs = (outputs[:, 8:] * signals.gate).split(_OUTPUT_COUNTS[2:], 1)
        chroma_offset, middle_terms, luma_offset, top_gain = gated_outputs
        luma_change, chroma_change = signals.color_shift.split([1, 2], 1)
        chroma_change = chroma_change.addcmul(chroma_offset, signals.chroma_contrast)
        for index, band in enumerate(signals.residual_bands):
            luma_weight, chroma_weight = (
                (weights[:, index, None] + _INITIAL_WEIGHTS[index]).clamp(
                    min=1 if is_clean else -math.inf
                )
                for weights in (luma_weights, chroma_weights)
            )
            luma_change = luma_change.addcmul(band[:, :1], luma_weight)
            chroma_change = chroma_change.addcmul(band[:, 1:], chroma_weight)

        size = middle.shape[-2:]
        luma, chroma = resize_images(torch.cat([luma_change, chroma_change], 1), size).split(
            [1, 2], 1
        )
        middle_terms = _upsample_x2(middle_terms.tanh())
        luma_gain, chroma_gain, shift_y, shift_x, source_weight = middle_terms.split(1, 1)
        luma = (
            (luma + F.pixel_shuffle(luma_offset * signals.luma_contrast, 2))
            .addcmul(signals.middle_band[:, :1], luma_gain)
            .addcmul(signals.middle_gradients[:, :1], shift_y)
            .addcmul(signals.middle_gradients[:, 1:], shift_x)
        )
        chroma = chroma.addcmul(signals.middle_band[:, 1:], chroma_gain)
        top_gain = 3 * (2 * top_gain - math.log(2)).sigmoid() - 1  # -1 to 2, and 0 at 0
        # Bilinear upsampling does not ring, so this term can reproduce a flat color exactly.
        change = torch.cat([luma, chroma], 1).lerp(
            _upsample_x2(source) - middle_ycbcr, source_weight
        )
        rgb = ycbcr_to_rgb(change)
        return torch.cat([rgb, F.pixel_shuffle(top_gain, 2)], 1)

    def _predict(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        features = features.contiguous(memory_format=torch.channels_last)
        if height % 2 or width % 2:
            features = F.pad(features, [0, width % 2, 0, height % 2], mode="replicate")
        skip = self.encoder(self.stem(features))
        inner = self.before_context(self.down(skip))
        context = self.squeeze(inner).abs()
        length = 2 * _CONTEXT_RADIUS + 1
        for kernel, padding in (
            ((length, 1), (_CONTEXT_RADIUS, 0)),
            ((1, length), (0, _CONTEXT_RADIUS)),
        ):
            context = F.avg_pool2d(context, kernel, 1, padding, count_include_pad=False)
        inner = self.after_context(inner + self.excite(context))
        outputs: Tensor = self.head(self.decoder(skip + _upsample_x2(self.up(inner))))
        return outputs[..., :height, :width].contiguous()


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.second(F.silu(self.first(features), inplace=True))
        return residual.add_(features)


def _upsample_x2(images: Tensor) -> Tensor:
    return F.interpolate(images, scale_factor=2, mode="bilinear")


def _compute_signals(source: Tensor, low: Tensor, middle: Tensor, top_energy: Tensor) -> _Signals:
    """The inputs are YCbCr. Features are divided by the local contrast, or are logarithms."""
    residual = source - low
    levels = [residual]
    for dilation in (1, 2, 4):
        levels.append(blur_binomial(levels[-1], dilation))
    tone = levels[3]
    tone_error = (tone / _MAX_TONE_ERROR).tanh() * _MAX_TONE_ERROR
    residual_bands = [tone_error, *(levels[index] - levels[index + 1] for index in (2, 1, 0))]
    fine_residual, texture_residual = residual_bands[-1], residual - tone
    residual_bands[-1] = fine_residual.lerp(blur_binomial(fine_residual), -_PRE_EMPHASIS)
    mismatch = blur_binomial(blur_binomial(texture_residual.square().sum(1, keepdim=True)), 2)
    low_smooth = blur_binomial(low)
    low_detail = low - low_smooth
    source_detail = low_detail + fine_residual
    middle_band = middle - resize_images(low, middle.shape[-2:])
    middle_luma = F.pixel_unshuffle(middle_band[:, :1], 2)
    # JPEG removes diagonal high frequencies first, and noise adds them.
    diagonal = F.pad(source[:, :1], [1] * 4, mode="replicate").diff(2, -1).diff(2, -2) / 6

    chroma_details = (low_detail[:, 1:], source_detail[:, 1:], texture_residual[:, 1:])
    terms = (low_detail[:, :1], fine_residual[:, :1], middle_luma, diagonal, *chroma_details)
    energies = blur_binomial(
        torch.cat([*(term.square().mean(1, keepdim=True) for term in terms), top_energy], 1)
    )
    luma_contrast = energies[:, :3].sum(1, keepdim=True).sqrt()
    chroma_contrast = energies[:, 5:7].sum(1, keepdim=True).sqrt()
    luma_scale, chroma_scale = (1 / (x + _MIN_CONTRAST) for x in (luma_contrast, chroma_contrast))
    scale = torch.cat([luma_scale, chroma_scale, chroma_scale], 1)
    features = [
        energies.add((0.3 / 255) ** 2).log_().mul_(0.25).add_(2.3),
        (source[:, :1] - 0.5) * 3,
        source[:, 1:] * 4,
        F.softsign(tone * 30),
        (levels[1] - tone) * scale * 2,
        fine_residual * scale * 2,
        low_detail * scale * 2,
        middle_luma * luma_scale * 2,
        F.softsign(_compute_gradients(low[:, :1]) * luma_scale * 0.5) * 2,
        F.softsign((low_smooth - blur_binomial(low_smooth, 2)) * scale) * 2,
    ]
    tone_error *= mismatch / (mismatch + _UNIFORM_RMS**2)
    return _Signals(
        torch.cat(features, 1),
        tone - tone_error,
        residual_bands,
        mismatch / (mismatch + _GATE_RMS**2),
        middle_band,
        _compute_gradients(middle[:, :1]) / 2,
        luma_contrast,
        chroma_contrast,
    )


def _compute_gradients(plane: Tensor) -> Tensor:
    """Return the vertical and the horizontal central difference as two channels."""
    padded = F.pad(plane, [1] * 4, mode="replicate")
    vertical = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return torch.cat([vertical, padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]], 1)
