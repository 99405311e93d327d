"""Draw schedules, analyses, spectrum reports, training runs and tuning results."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from ..analysis.fusion import COMPONENTS
from ..analysis.fusion_curves import COMPONENT_PAIRS, THUMBNAIL_SIZE, Analysis
from ..enhancement.schedule import Schedule
from ..fit.training import Training
from ..fit.tuning import TuningResult
from ..image.ops import resize_images
from ..metrics.spectrum import FREQUENCIES
from ..metrics.spectrum_report import BICUBIC_NAME, TRUTH_NAME, SpectrumReport
from ..reports import format_tuning_objective
from .contact_sheet import draw_contact_sheet
from .line_chart import Panel, Series, draw_line_chart
from .style import BLUE, COMPONENT_COLORS, GREEN, MUTED, ORANGE, can_draw

_NOISE_AXIS = "progress by noise level (0 = pure noise, 1 = clean)"
_DIFFERENCE_GAIN = 8
_FILMSTRIP_COLUMN_COUNT = 4
_TITLES = {"phase_until": "Phase and amplitude", "low_until": "Low band and high band"}


def draw_schedule_plot(schedule: Schedule, summary: str) -> Image.Image:
    progress = [step / 500 for step in range(501)]
    stage_weights = [schedule.get_weights(value) for value in progress]
    x_label = (
        _NOISE_AXIS if schedule.relative_to == "model" else "fraction of this sampler's steps done"
    )
    panels = []
    for (field, names), module in zip(
        COMPONENT_PAIRS.items(), ("APEM, if used", "HLEM"), strict=True
    ):
        series = [
            Series(
                name,
                progress,
                [getattr(weights, name) for weights in stage_weights],
                COMPONENT_COLORS[name],
            )
            for name in names
        ]
        switch = getattr(schedule, field)
        markers = [(switch, f"{field} {switch:.2f}")]
        panels.append(Panel(f"{_TITLES[field]} ({module})", x_label, "enhanced", series, markers))
    return draw_line_chart(panels, summary, plot_height=120)


def draw_analysis_plot(analysis: Analysis) -> Image.Image:
    """The paper's Figure 1a."""
    panels = []
    for field, names in COMPONENT_PAIRS.items():
        series = [
            Series(
                name,
                analysis.progress,
                analysis.get_curve(name),
                COMPONENT_COLORS[name],
                show_points=True,
            )
            for name in names
        ]
        split = analysis.splits[field]
        markers = []
        if split.crossing is not None:
            label = "split" if split.status == "found" else "reversed at"
            markers.append((split.crossing, f"{label} {split.crossing:.2f}"))
        if len(split.per_image) > 1 and (found := split.found_per_image):
            series.append(
                Series("each image's split", found, [0] * len(found), MUTED, show_points=True)
            )
        suffix = {"found": "", "reversed": ": reverse order"}.get(split.status, ": no split")
        panels.append(Panel(_TITLES[field] + suffix, _NOISE_AXIS, "error (MSE)", series, markers))
    return draw_line_chart(panels, analysis.text)


def draw_filmstrip(analysis: Analysis, thumbnails: Sequence[Sequence[Tensor]]) -> Image.Image:
    """The paper's Figure 2: a row for each component, at up to four evenly spaced points.

    `thumbnails` are (1, 1 or 3, height, width) in [0, 1], by component and then by point.
    """
    point_count = len(analysis.progress)
    indices = np.linspace(0, point_count - 1, min(point_count, _FILMSTRIP_COLUMN_COUNT)).round()
    sides = thumbnails[0][0].shape[-2:]
    size = [
        max(1, round(side * THUMBNAIL_SIZE / max(sides))) for side in sides
    ]  # latents are small
    cells = [
        (f"{name} {analysis.progress[index]:.2f}", resize_images(row[index], size, "bilinear")[0])
        for name, row in zip(COMPONENTS, thumbnails, strict=True)
        for index in map(int, indices)
    ]
    title = "One component of the sample, by progress"
    return draw_contact_sheet(cells, len(indices), min_cell_width=THUMBNAIL_SIZE, title=title)


def draw_spectrum_plot(report: SpectrumReport) -> Image.Image:
    report = _replace_undrawable_names(report)
    results = report.result_names
    colors = {
        BICUBIC_NAME: MUTED,
        TRUTH_NAME: GREEN,
        **dict(zip(results, (BLUE, ORANGE), strict=False)),
    }
    series = [
        Series(name, FREQUENCIES.tolist(), power.tolist(), colors[name])
        for name, power in report.spectra.items()
    ]
    markers = [] if report.source_limit is None else [(report.source_limit, "the source's limit")]
    x_label = "frequency (0 = broad shapes, 1 = single pixels)"
    panel = Panel("Detail at each size", x_label, "power (dB)", series, markers)
    return draw_line_chart([panel], report.text.replace("\n\n", "\n"), plot_height=320)


def draw_comparison_sheet(report: SpectrumReport) -> Image.Image:
    """Unscaled crops of where two results differ most, in a 2x2 grid under the verdict."""
    report = _replace_undrawable_names(report)
    cells = list(report.crops.items())
    if len(cells) < 4:
        first, second, *_ = report.crops.values()
        difference = (first - second).mul_(_DIFFERENCE_GAIN).add_(0.5)
        cells.append((f"difference x{_DIFFERENCE_GAIN}", difference))
    return draw_contact_sheet(cells, 2, title=report.verdict)


def _replace_undrawable_names(report: SpectrumReport) -> SpectrumReport:
    """Label a result by its parameter if no installed font can draw its name."""
    new_names, drawable_text = {}, ""
    for name, parameter in zip(report.result_names, ("image", "compare"), strict=False):
        if can_draw(drawable_text + name):  # the verdict has both names in one line
            drawable_text += name
        else:
            new_names[name] = f"({parameter} input)"
    return report.rename_results(new_names)


def draw_loss_plot(training: Training) -> Image.Image:
    step_count = len(training.losses)
    groups = np.array_split(
        np.arange(step_count), min(step_count, 20)
    )  # single batches are too noisy
    means = [float(np.take(training.losses, group).mean()) for group in groups]
    series = [Series("training", [float(group.mean()) + 1 for group in groups], means, BLUE)]
    for label, step, loss, color in (
        ("held out, before", 0, training.before, ORANGE),
        ("held out, after", step_count, training.after, GREEN),
    ):
        if loss is not None:
            series.append(Series(label, [step], [loss], color, show_points=True))
    return draw_line_chart(
        [Panel("APEM training", "step", "loss", series)], training.report(), plot_height=320
    )


def draw_tuning_sheet(tuning: TuningResult) -> Image.Image:
    cells = []
    for trial in tuning.trials:
        suffix = ", kept" if trial is tuning.best else ""
        cells.append((f"{trial.label}\nscore {trial.score:.4f}{suffix}", trial.crop))
    if tuning.ground_truth_crop is not None:
        cells.append(("reference", tuning.ground_truth_crop))
    return draw_contact_sheet(
        cells,
        columns=math.ceil(len(cells) ** 0.5),
        highlight=[trial is tuning.best for trial in tuning.trials].index(True),
        title=f"Score: {format_tuning_objective(tuning)}.\n{tuning.verdict}",
    )
