"""Measure an upscaled image, and compare it with a second one, for any upscaler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import TFDSRError
from ..image.alignment import (
    Alignment,
    AlignmentError,
    align_reference,
    align_source,
    estimate_alignment,
    get_max_trim,
    intersect_overlaps,
)
from ..image.alpha import (
    bleed_colors,
    compute_visibility_mask,
    compute_visible_mean,
    join_alpha,
    split_alpha,
)
from ..image.ops import match_frames, quantize_to_8bit, resize_images
from ..reports import format_spectrum_report, format_verdict
from .comparison import (
    BLOCKY_THRESHOLD_DB,
    Comparison,
    GroundTruthScores,
    SourceScores,
    UpscaleScores,
)
from .detail_match import create_detail_match_scorer
from .difference import (
    PATCH_SIZE,
    find_max_energy_crop,
    measure_color_error,
    measure_max_difference,
)
from .full_reference import compute_psnr_rgb, compute_psnr_y
from .spectrum import (
    FREQUENCIES,
    compute_power_spectrum,
    compute_spectrum_gap,
    measure_block_edges,
    measure_grid_db,
)

BICUBIC_NAME = "plain resize"
TRUTH_NAME = "truth"
_DEFAULT_DETAIL_CUTOFF = 0.5  # a fraction of Nyquist, used unless a smaller source defines it


@dataclass(frozen=True)
class SpectrumReport:
    """The measurements of `spectrum_report`.

    Attributes:
        spectra: The batch's mean power spectrum in dB, by image name.
        source_limit: The source's Nyquist frequency as a fraction of the result's, or None.
        crops: (3, height, width) crops of the region where the compared images differ most.
        scores: The scores of `images`, then of `compare` or else of the source's bicubic resize.
        comparison: The ranking of the two entries of `scores`. None if there is only one.
        size: The (height, width) of the measured area.
        image_count: The batch size.
        result_alignments: The position of each result in the grid that they are measured on.
        source_alignment: The position of the source in that grid, or None.
        truth_alignment: The position of the ground truth in that grid, or None.
    """

    spectra: dict[str, Tensor]
    source_limit: float | None
    crops: dict[str, Tensor]
    scores: dict[str, UpscaleScores]
    comparison: Comparison | None
    size: tuple[int, int]
    image_count: int
    result_alignments: dict[str, Alignment]
    source_alignment: Alignment | None
    truth_alignment: Alignment | None

    @property
    def result_names(self) -> list[str]:
        """The names of the one or two results that were passed."""
        return [name for name in self.scores if name != BICUBIC_NAME]

    @property
    def verdict(self) -> str:
        return format_verdict(self)

    @property
    def text(self) -> str:
        return format_spectrum_report(self)

    def rename_results(self, new_names: Mapping[str, str]) -> SpectrumReport:
        """A copy in which each key of `new_names` is replaced by its value."""

        def rename_keys[T](values: dict[str, T]) -> dict[str, T]:
            return {new_names.get(name, name): value for name, value in values.items()}

        return replace(
            self,
            spectra=rename_keys(self.spectra),
            crops=rename_keys(self.crops),
            scores=rename_keys(self.scores),
            result_alignments=rename_keys(self.result_alignments),
        )


def spectrum_report(
    images: Tensor,
    source: Tensor | None = None,
    compare: Tensor | None = None,
    truth: Tensor | None = None,
    names: tuple[str, str] = ("image", "compare"),
) -> SpectrumReport:
    """Measure the detail and fidelity of `images`, and rank it against a second result.

    Every tensor is (batch, 1, 3 or 4 channels, height, width) in [0, 1], and a batch of one is
    broadcast. All inputs are aligned, and only their overlap is measured. Results of different
    sizes are measured at the larger one. Transparent pixels are ignored.

    Args:
        images: The upscaled images.
        source: The low-resolution input. Default: None, which omits detail gain and fidelity.
        compare: A second result. Default: None, which uses a bicubic resize of `source`, if any.
        truth: The high-resolution ground truth. Default: None, which omits its scores.
        names: The labels of `images` and `compare`. Default: ("image", "compare").
    """
    if len({*names, BICUBIC_NAME, TRUTH_NAME}) != 4 or not all(names):
        raise TFDSRError(
            f"names must be two different names other than {BICUBIC_NAME!r} and {TRUTH_NAME!r}, "
            f"got {names!r}. Use, for example, 'on' and 'off'."
        )
    results = {names[0]: images.cpu()}
    if compare is not None:
        results[names[1]] = compare.cpu()
    rgb_by_name, alignments, source_metrics = _align_inputs(results, source, truth)
    source_limit = None if source_metrics is None else source_metrics.nyquist_limit
    truth_metrics = None if truth is None else _GroundTruthMetrics(rgb_by_name[TRUTH_NAME])

    spectra = {name: compute_power_spectrum(rgb).mean(0) for name, rgb in rgb_by_name.items()}
    cutoff = _DEFAULT_DETAIL_CUTOFF
    if source_limit is not None and source_limit < FREQUENCIES[-1]:
        cutoff = source_limit
    power_db = {name: float(power[cutoff < FREQUENCIES].mean()) for name, power in spectra.items()}
    scored_names = [name for name in rgb_by_name if name != TRUTH_NAME][:2]
    scores = {
        name: _score_image(name, rgb_by_name[name], power_db, source_metrics, truth_metrics)
        for name in scored_names
    }

    comparison = None
    crops = {}
    if len(scores) == 2:
        comparison = _compare_images(rgb_by_name, spectra, scores, cutoff)
        crops = _crop_max_difference(rgb_by_name, scored_names)
    batch_size, _, height, width = rgb_by_name[names[0]].shape
    return SpectrumReport(
        spectra=spectra,
        source_limit=source_limit,
        crops=crops,
        scores=scores,
        comparison=comparison,
        size=(height, width),
        image_count=batch_size,
        result_alignments={name: alignments[name] for name in results},
        source_alignment=alignments.get(BICUBIC_NAME),
        truth_alignment=alignments.get(TRUTH_NAME),
    )


def _align_inputs(
    results: dict[str, Tensor], source: Tensor | None, ground_truth: Tensor | None
) -> tuple[dict[str, Tensor], dict[str, Alignment], _SourceMetrics | None]:
    """Resample all inputs to one grid, crop them to their overlap, and gray out transparency.

    The images are returned in the legend's order: results, bicubic resize, ground truth.
    """
    grid = _select_reference_grid(list(results.values()))
    batch_size = len(grid)
    rgb_by_name, alignments, alphas = {}, {}, []
    for name, result in results.items():
        alignment = alignments[name] = _align_result(result, grid, name)
        rgb, alpha = split_alpha(result)
        rgb_by_name[name] = match_frames(alignment.resample(rgb), batch_size, f"{name} image")
        if alpha is not None:
            alphas.append(alignment.resample(alpha))
    mask = compute_visibility_mask(grid.shape[-2:], *alphas)
    masked_grid = join_alpha(
        grid[:, :3], None if mask is None else mask.expand(batch_size, -1, -1, -1)
    )
    if source is not None:
        alignments[BICUBIC_NAME] = align_source(source, masked_grid)
    if ground_truth is not None:
        ground_truth, alignments[TRUTH_NAME] = align_reference(ground_truth, masked_grid, "truth")

    overlap = intersect_overlaps(list(alignments.values()))
    rgb_by_name = {name: rgb[overlap] for name, rgb in rgb_by_name.items()}
    mask = None if mask is None else mask[overlap]
    source_metrics = None
    if source is not None:
        source = match_frames(source.cpu(), batch_size, "source")
        source_metrics = _SourceMetrics(source, alignments[BICUBIC_NAME].crop(overlap), mask)
        rgb_by_name[BICUBIC_NAME] = source_metrics.bicubic
    if ground_truth is not None:
        rgb_by_name[TRUTH_NAME] = ground_truth[overlap]
    if mask is not None:
        rgb_by_name = {name: (rgb - 0.5).mul_(mask).add_(0.5) for name, rgb in rgb_by_name.items()}
    return rgb_by_name, alignments, source_metrics


def _compare_images(
    rgb_by_name: dict[str, Tensor],
    spectra: dict[str, Tensor],
    scores: dict[str, UpscaleScores],
    cutoff: float,
) -> Comparison:
    """Compare the two images that `scores` names. Spectra are compared above `cutoff`."""
    first_name, second_name = scores
    first, second = rgb_by_name[first_name], rgb_by_name[second_name]
    spectrum_gap = compute_spectrum_gap(spectra[first_name], spectra[second_name], cutoff)
    return Comparison(
        max_difference=measure_max_difference(first, second),
        color_difference=measure_color_error(first - second),
        spectrum_gap_db=float(spectrum_gap),
        psnr=float(compute_psnr_y(first, second).mean()),
        scores=(scores[first_name], scores[second_name]),
    )


def _crop_max_difference(rgb_by_name: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Crop the two images in `names`, and any ground truth and resize, where the two differ most."""
    first, second = (rgb_by_name[name] for name in names)
    crop_index = find_max_energy_crop((first - second).square_().mean(1, keepdim=True))
    return {
        name: rgb_by_name[name][crop_index][0].clone()
        for name in (*names, BICUBIC_NAME, TRUTH_NAME)
        if name in rgb_by_name
    }


def _score_image(
    name: str,
    rgb: Tensor,
    power_db: dict[str, float],
    source_metrics: _SourceMetrics | None,
    truth_metrics: _GroundTruthMetrics | None,
) -> UpscaleScores:
    """`power_db` has each image's mean high-frequency power, by name."""
    grid_db = min(measure_grid_db(rgb), max(0.0, power_db[name] - power_db.get(BICUBIC_NAME, -100)))
    blockiness_db = measure_block_edges(rgb)
    if truth_metrics is not None and truth_metrics.blockiness_db >= BLOCKY_THRESHOLD_DB:
        # A grid that the ground truth has too, as in pixel art, is not an artifact.
        grid_db = 0.0
        blockiness_db = max(0.0, blockiness_db - truth_metrics.blockiness_db)
    detail_db = power_db[name] - grid_db
    return UpscaleScores(
        detail_db=detail_db,
        detail_gain_db=None if source_metrics is None else detail_db - power_db[BICUBIC_NAME],
        grid_db=grid_db,
        blockiness_db=blockiness_db,
        source=None if source_metrics is None else source_metrics(rgb),
        truth=None if truth_metrics is None else truth_metrics(rgb),
    )


def _select_reference_grid(results: list[Tensor]) -> Tensor:
    """The larger result, unless the smaller is only a crop of it."""
    smaller = min(results, key=lambda result: result[0, 0].numel())
    larger = max(results, key=lambda result: result[0, 0].numel())
    is_crop = larger.shape[-1] - smaller.shape[-1] <= get_max_trim(smaller.shape[-1])
    reference_grid = join_alpha(*split_alpha(smaller if is_crop else larger))
    return match_frames(reference_grid, max(map(len, results)), "image")


def _align_result(result: Tensor, reference_grid: Tensor, name: str) -> Alignment:
    try:
        return estimate_alignment(reference_grid, result, f"{name} image")
    except AlignmentError:
        if result.shape[-2:] != reference_grid.shape[-2:]:
            raise
        return Alignment.create_identity(
            reference_grid.shape[-2:]
        )  # two spectra need no correspondence


class _GroundTruthMetrics:
    def __init__(self, ground_truth: Tensor) -> None:
        self._ground_truth = ground_truth
        self._score_detail_match = create_detail_match_scorer(ground_truth, ground_truth)
        self.blockiness_db = measure_block_edges(ground_truth)

    def __call__(self, rgb: Tensor) -> GroundTruthScores:
        return GroundTruthScores(
            psnr_y=float(compute_psnr_y(rgb, self._ground_truth).mean()),
            psnr_rgb=float(compute_psnr_rgb(rgb, self._ground_truth).mean()),
            color_error=measure_color_error(rgb - self._ground_truth),
            detail_match=self._score_detail_match(rgb),
        )


class _SourceMetrics:
    """Scores a result by downsampling it to the low-resolution source."""

    def __init__(
        self, source: Tensor, alignment: Alignment, visibility_mask: Tensor | None
    ) -> None:
        low_res, alpha = split_alpha(source)
        canvas_mask = (
            None if visibility_mask is None else alignment.resample_to_canvas(visibility_mask)
        )
        self._low_res = bleed_colors(
            low_res, compute_visibility_mask(low_res.shape[-2:], alpha, canvas_mask), 3
        )
        coverage = alignment.invert().get_coverage(low_res)
        self._source_mask = compute_visibility_mask(
            low_res.shape[-2:], alpha, canvas_mask, coverage
        )
        self._alignment = alignment
        self._visibility_mask = visibility_mask
        self.bicubic = quantize_to_8bit(alignment.resample(self._low_res))
        self.nyquist_limit = min(1.0, low_res.shape[-1] / alignment.canvas_size[1])

    def __call__(self, rgb: Tensor) -> SourceScores:
        canvas = self._alignment.resample_to_canvas(
            rgb if self._visibility_mask is None else self.bicubic.lerp(rgb, self._visibility_mask),
            self._low_res,
        )
        error = resize_images(canvas, self._low_res.shape[-2:]) - self._low_res
        drift = compute_visible_mean(error, self._source_mask).mean(0).flatten() * 255
        error = error if self._source_mask is None else error * self._source_mask
        zero = error.new_zeros(())
        return SourceScores(
            psnr_y=float(compute_psnr_y(error, zero).mean()),
            psnr_rgb=float(compute_psnr_rgb(error, zero).mean()),
            color_error=measure_color_error(error, max(1, round(PATCH_SIZE * self.nyquist_limit))),
            color_drift=tuple(drift.tolist()),
        )
