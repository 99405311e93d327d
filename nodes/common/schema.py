"""Socket types and inputs that several nodes share."""

from __future__ import annotations

from typing import Any, Literal

import comfy.samplers
from comfy_api.latest import io

from ...tfdsr import HLEM

type Category = Literal["upscale", "sampling", "measure", "train and tune", "models"]

ScheduleSocket = io.Custom("TFDSR_SCHEDULE")
AnalysisSocket = io.Custom("TFDSR_ANALYSIS")
APEMSocket = io.Custom("TFDSR_APEM")


def make_schema(*, category: Category, search_aliases: list[str], **fields: Any) -> io.Schema:
    """A schema in one of the pack's submenus. `fields` are those of `io.Schema`."""
    schema = io.Schema(category=f"TFDSR/{category}", **fields)
    schema.search_aliases = search_aliases  # not a constructor argument in ComfyUI 0.3.75
    return schema


def make_float_input(
    name: str, default: float, minimum: float, maximum: float, tooltip: str, step: float = 0.01
) -> io.Float.Input:
    return io.Float.Input(
        name, default=default, min=minimum, max=maximum, step=step, tooltip=tooltip
    )


def make_seed_input(tooltip: str) -> io.Int.Input:
    return io.Int.Input(
        "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip=tooltip
    )


def make_cutoff_input() -> io.Float.Input:
    return make_float_input(
        "cutoff",
        HLEM().cutoff,
        0,
        1.5,
        "Where broad shapes end and fine detail begins. Raise it to count finer detail as low band. "
        "It means the same detail size at any resolution.",
        step=0.0005,
    )


def make_schedule_input(default_description: str = "the paper's") -> io.Input:
    return ScheduleSocket.Input(
        "schedule",
        optional=True,
        tooltip=f"From TFDSR Timestep Controller: when each stage acts. "
        f"If not connected, {default_description}.",
    )


def make_slider_input(name: str, default: float, minimum: float, tooltip: str) -> io.Float.Input:
    display = io.NumberDisplay.slider
    return io.Float.Input(
        name, default=default, min=minimum, max=1, step=0.01, display_mode=display, tooltip=tooltip
    )


def make_bundled_model_inputs() -> list[io.Input]:
    return [
        io.Image.Input("image", tooltip="The low-resolution image, up to 4096x3072."),
        make_transparency_input("mask"),
    ]


def make_bundled_sampler_outputs() -> list[io.Output]:
    """Return the outputs that feed KSampler's positive, negative and latent_image."""
    return [
        io.Conditioning.Output(
            display_name="positive", tooltip="The low-resolution image, as a prompt."
        ),
        io.Conditioning.Output(
            display_name="negative", tooltip="The same, since this model has no cfg."
        ),
        io.Latent.Output(display_name="latent", tooltip="The bicubic upscale, to start from."),
    ]


def make_transparency_input(name: str) -> io.Input:
    return io.Mask.Input(
        name, optional=True, tooltip="Load Image's MASK, to keep the transparency."
    )


def make_apem_input() -> io.Input:
    return APEMSocket.Input(
        "apem",
        optional=True,
        tooltip="Learned weights that adapt the model to a kind of damage. If not connected, APEM is off.",
    )


def make_ksampler_inputs() -> list[io.Input]:
    """Return KSampler's inputs, with its names, order and defaults."""
    samplers = comfy.samplers.KSampler
    return [
        io.Model.Input("model", tooltip="The model to sample with."),
        make_seed_input("Picks the noise, and with it the invented detail."),
        io.Int.Input(
            "steps", default=20, min=1, max=10000, tooltip="More steps add detail and time."
        ),
        make_float_input("cfg", 8.0, 0, 100, "Higher follows the prompt more strongly.", step=0.1),
        io.Combo.Input("sampler_name", samplers.SAMPLERS, tooltip="Use your workflow's sampler."),
        io.Combo.Input("scheduler", samplers.SCHEDULERS, tooltip="Use your workflow's scheduler."),
        io.Conditioning.Input("positive", tooltip="What the image should show."),
        io.Conditioning.Input("negative", tooltip="What the image should not show."),
        io.Latent.Input("latent_image", tooltip="The latent to start from."),
        make_float_input("denoise", 1.0, 0, 1, "Lower keeps more of the starting image."),
    ]


def make_image_output(name: str, tooltip: str) -> io.Output:
    return io.Image.Output(display_name=name, tooltip=tooltip)


def make_text_output(name: str, tooltip: str) -> io.Output:
    return io.String.Output(display_name=name, tooltip=f"{tooltip} Read it with Preview Any.")
