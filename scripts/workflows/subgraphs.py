"""Subgraphs and note paragraphs that several templates share."""

from __future__ import annotations

from typing import Any, NamedTuple

from scripts.workflows.graph import Graph, Output
from scripts.workflows.layout import Panel

# KSampler's inputs by name, without `model`.
SamplerInputs = dict[str, Any]

UPLOAD_NOTE = "**Your own image:** press *choose file to upload*, then Run."
DIRECTORY_NOTE = (
    "**Many images:** put them in a subfolder of ComfyUI's `input`, press R, and pick that folder "
    "in *Picture*."
)
MASK_NOTE = (
    "**To leave a face as the model made it:** right-click *Picture*, open the mask editor, and paint "
    "over it."
)
DATASET_NOTE = (
    "**Your own images:** put 16 or more sharp ones in a subfolder of ComfyUI's `input`, press R, "
    "and pick that folder in *Pictures to learn from*."
)
SAVED_APEM_NOTE = (
    "**Afterward** press *Keep as Load APEM*, so that it does not train again. The file is in "
    "`models/tfdsr`, for any workflow. Canceling keeps what was learned so far."
)
COMPARISON_NOTE = (
    "**Comparison** shows where TFDSR on and off differ most, and says which is better. Both use the "
    "same controls. Mute it (Ctrl+M) to halve the time."
)


class ImageInput(NamedTuple):
    """The outputs of TFDSRSamplePhoto."""

    source: Output
    original: Output
    mask: Output
    ground_truth: Output
    region: Output
    filename_prefix: Output


def add_image_input(
    graph: Graph, sample_name: str = "astronaut", title: str = "Picture", panel: Panel = "Input"
) -> ImageInput:
    return ImageInput(*graph.add_node("TFDSRSamplePhoto", title, panel=panel, photo=sample_name))


def add_resize(graph: Graph, image: Output, max_side: int) -> Output:
    """Resize `image` so that its longer side is `max_side` pixels."""
    return graph.add_node(
        "ImageScaleToMaxDimension",
        "Size of the result",
        panel="Controls",
        image=image,
        upscale_method="lanczos",
        largest_size=max_side,
    )[0]


def add_sampler_pair(
    graph: Graph,
    model: Output,
    baseline_model: Output,
    vae: Output,
    sampler_inputs: SamplerInputs,
    panel: Panel | None = None,
) -> tuple[Output, Output]:
    """Sample both models with shared settings, and return their decoded images.

    The nodes for the seed, steps, denoise and cfg go in `panel` (default: internal nodes).
    """
    schedule = {name: sampler_inputs[name] for name in ("scheduler", "steps", "denoise")}
    (sigmas,) = graph.add_node(
        "BasicScheduler", "Steps and denoise", panel=panel, model=baseline_model, **schedule
    )
    (noise,) = graph.add_node("RandomNoise", "Seed", panel=panel)
    (sampler,) = graph.add_node("KSamplerSelect", sampler_name=sampler_inputs["sampler_name"])
    if sampler_inputs["cfg"] == 1:
        guider_type = "BasicGuider"
        guider_inputs = {"conditioning": sampler_inputs["positive"]}
    else:
        guider_type = "CFGGuider"
        (cfg,) = graph.add_node("PrimitiveFloat", "cfg", panel=panel, value=sampler_inputs["cfg"])
        guider_inputs = {name: sampler_inputs[name] for name in ("positive", "negative")}
        guider_inputs["cfg"] = cfg

    def add_branch(branch_model: Output, label: str) -> Output:
        (guider,) = graph.add_node(
            guider_type, f"Model, {label}", model=branch_model, **guider_inputs
        )
        latent, _ = graph.add_node(
            "SamplerCustomAdvanced",
            f"Sampler, {label}",
            noise=noise,
            guider=guider,
            sampler=sampler,
            sigmas=sigmas,
            latent_image=sampler_inputs["latent_image"],
        )
        return graph.add_node("VAEDecode", f"Decode, {label}", samples=latent, vae=vae)[0]

    return add_branch(model, "on"), add_branch(baseline_model, "off")


def add_finish(
    graph: Graph,
    image: ImageInput,
    upscaled: Output,
    title: str = "",
    panel: Panel | None = "Controls",
    **widget_values: Any,
) -> Output:
    """Apply Finish to `upscaled`, with the transparency and the painted mask of `image`."""
    return graph.add_node(
        "TFDSRFinish",
        title,
        panel=panel,
        image=upscaled,
        source=image.source,
        source_mask=image.mask,
        region=image.region,
        **widget_values,
    )[0]


def add_finish_comparison(
    graph: Graph, image: ImageInput, upscaled: Output, upscaler_name: str
) -> None:
    """Save `upscaled` with Finish, and compare that with `upscaled` alone."""
    add_outputs(
        graph,
        add_finish(graph, image, upscaled),
        upscaled,
        names=f"finished, {upscaler_name} alone",
        filename_prefix=image.filename_prefix,
        source=image.source,
        truth=image.ground_truth,
    )


def add_outputs(
    graph: Graph,
    image: Output,
    baseline: Output,
    names: str = "TFDSR on, TFDSR off",
    result_panel: Panel | None = "Result",
    filename_prefix: Output | str = "TFDSR/result",
    report_panel: Panel | None = "Comparison",
    **report_inputs: Any,
) -> None:
    """Save `image`, and compare it with `baseline` in a Spectrum Report."""
    graph.add_node(
        "SaveImage", "Result", panel=result_panel, images=image, filename_prefix=filename_prefix
    )
    graph.add_node(
        "TFDSRSpectrumReport",
        panel=report_panel,
        image=image,
        compare=baseline,
        names=names,
        **report_inputs,
    )


def add_tuner(
    graph: Graph, model: Output, vae: Output, ground_truth: Output, sampler_inputs: SamplerInputs
) -> Output:
    """Return `model`, patched with the tuned gains."""
    return graph.add_node(
        "TFDSRTuner", panel="Work", model=model, vae=vae, reference=ground_truth, **sampler_inputs
    )[0]


def add_apem_trainer(
    graph: Graph, model: Output, latents: Output, conditioning: Output, **widget_values: Any
) -> Output:
    """Return `model`, patched with the trained APEM and with HLEM disabled."""
    apem, *_ = graph.add_node(
        "TFDSRTrainAPEM",
        panel="Work",
        model=model,
        latents=latents,
        conditioning=conditioning,
        **widget_values,
    )
    return graph.add_node(
        "TFDSRModelPatch", panel="Controls", model=model, apem=apem, low_gain=0.0, high_gain=0.0
    )[0]
