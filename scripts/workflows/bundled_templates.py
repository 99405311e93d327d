"""Templates for the bundled models. Each builder adds nodes to a graph and returns its note."""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from scripts.workflows import subgraphs
from scripts.workflows.graph import Graph, Output
from scripts.workflows.subgraphs import (
    DATASET_NOTE,
    DIRECTORY_NOTE,
    MASK_NOTE,
    SAVED_APEM_NOTE,
    UPLOAD_NOTE,
    SamplerInputs,
)
from tfdsr.reference.model import REFERENCE


class _ReferenceOutputs(NamedTuple):
    """TFDSR Reference, prepared for one image."""

    model: Output
    vae: Output
    sampler_inputs: SamplerInputs


def build_upscale(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph)
    (result,) = graph.add_node(
        "TFDSRUpscale", panel="Controls", image=image.source, mask=image.mask, region=image.region
    )
    graph.add_node(
        "SaveImage", "Result", panel="Result", images=result, filename_prefix=image.filename_prefix
    )
    return (
        "### Upscale with one node\n\nPress **Run**. Set **scale**, or **longer_side** for a size in "
        f"pixels.\n\n{UPLOAD_NOTE} Transparency is kept.\n\n{DIRECTORY_NOTE}\n\n**Another model:** "
        f"add *Load Upscale Model*, and connect it to `upscale_model`.\n\n{MASK_NOTE}"
    )


def build_quickstart(graph: Graph) -> str:
    # With a column of its own, Picture would push the last one under the minimap.
    image = subgraphs.add_image_input(graph, panel="Read me")
    model, vae, sampler_inputs = _add_reference_model(graph, image.source, image.mask)
    for name in ("seed", "steps"):
        value = sampler_inputs.get(name, 0)
        (sampler_inputs[name],) = graph.add_node("PrimitiveInt", name.capitalize(), value=value)
    baseline_latent, analysis, *_ = graph.add_node(
        "TFDSRFrequencyAnalyzer",
        "Frequency Analyzer, off",
        panel="Work",
        model=model,
        vae=vae,
        **sampler_inputs,
    )
    schedule, *_ = graph.add_node("TFDSRTimestepController", panel="Controls", analysis=analysis)
    (apem,) = graph.add_node("TFDSRLoadAPEM", apem_name=f"{REFERENCE.name} (bundled)")
    (patched_model,) = graph.add_node(
        "TFDSRModelPatch",
        panel="Controls",
        model=model,
        schedule=schedule,
        apem=apem,
        **asdict(REFERENCE.hlem),
    )
    (latent,) = graph.add_node("KSampler", "Sampler, on", model=patched_model, **sampler_inputs)
    subgraphs.add_outputs(
        graph,
        graph.add_node("VAEDecode", "Decode, on", samples=latent, vae=vae)[0],
        graph.add_node("VAEDecode", "Decode, off", samples=baseline_latent, vae=vae)[0],
        result_panel=None,
        filename_prefix=image.filename_prefix,
        source=image.source,
        truth=image.ground_truth,
    )
    return (
        "### Start here\n\nPress **Run**. The bundled diffusion model upscales the image four "
        "times.\n\n1. **Frequency Analyzer** measures when structure and detail settle.\n"
        "2. **Timestep Controller** switches there. Disconnect `analysis` to set it by hand.\n"
        "3. **Model Patch** enhances a second run. Change a gain, and Run again.\n\n"
        f"{UPLOAD_NOTE} For everyday use, the *upscale* template is faster and sharper."
    )


def build_analyze(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph, panel="Read me")
    model, vae, sampler_inputs = _add_reference_model(graph, image.source, image.mask)
    _, analysis, _, filmstrip, *_ = graph.add_node(
        "TFDSRFrequencyAnalyzer", panel="Work", model=model, vae=vae, **sampler_inputs
    )
    graph.add_node("PreviewImage", "Filmstrip", panel="Result", images=filmstrip)
    schedule, *_ = graph.add_node("TFDSRTimestepController", panel="Controls", analysis=analysis)
    (measured_model,) = graph.add_node(
        "TFDSRModelPatch", "Patch, measured", model=model, schedule=schedule
    )
    (paper_model,) = graph.add_node("TFDSRModelPatch", "Patch, the paper's", model=model)
    results = subgraphs.add_sampler_pair(graph, measured_model, paper_model, vae, sampler_inputs)
    subgraphs.add_outputs(
        graph,
        *results,
        names="measured, the paper's",
        result_panel=None,
        report_panel=None,
        source=image.source,
        truth=image.ground_truth,
    )
    return (
        "### Find your model's switch points\n\nThe Analyzer samples once and plots when each "
        "frequency component converges. The Controller turns its splits into a schedule, and "
        "the Spectrum Report below compares it with the paper's. On the bundled model the two "
        "schedules are close, so expect little difference.\n\n"
        "Connect your own model and prompts to measure its switch points.\n\nOne image gives "
        f"a rough answer; a batch gives a steadier one.\n\n{UPLOAD_NOTE}"
    )


def build_tune(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph, "cat", "A sharp picture")
    ground_truth = subgraphs.add_resize(graph, image.original, 448)
    (low_res,) = graph.add_node(
        "TFDSRDegrade", panel="Controls", image=ground_truth, severity="light"
    )
    model, vae, sampler_inputs = _add_reference_model(graph, low_res)
    tuned_model = subgraphs.add_tuner(graph, model, vae, ground_truth, sampler_inputs)
    results = subgraphs.add_sampler_pair(graph, tuned_model, model, vae, sampler_inputs)
    subgraphs.add_outputs(graph, *results, result_panel=None, source=low_res, truth=ground_truth)
    return (
        "### Find the gains that suit a model\n\nA sharp image is degraded and downscaled. The Tuner "
        "upscales it nine times and keeps the gains that come closest to the original, if any are "
        "visibly better than off.\n\n**Afterward** press *Keep as Model Patch*, so that it does not "
        f"tune again.\n\n{UPLOAD_NOTE}"
    )


def build_train_apem(graph: Graph) -> str:
    step_count = 4  # training backpropagates through every sampling step
    dataset = subgraphs.add_image_input(graph, "training set", "Pictures to learn from")
    (targets,) = graph.add_node(
        "ImageScale",
        image=dataset.original,
        upscale_method="lanczos",
        width=160,
        height=160,
        crop="center",
    )
    model, vae, training_inputs = _add_reference_model(
        graph, _add_noisy_degradation(graph, targets, seed=0)
    )
    (latents,) = graph.add_node("VAEEncode", pixels=targets, vae=vae)
    patched_model = subgraphs.add_apem_trainer(
        graph,
        model,
        latents,
        training_inputs["positive"],
        vae=vae,
        sampling_steps=step_count,
        steps=60,
        batch_size=2,
        file_name="reference",
    )

    ground_truth = subgraphs.add_image_input(graph, "coffee", "A picture to try it on").original
    low_res = _add_noisy_degradation(graph, ground_truth, seed=1)
    _, vae, sampler_inputs = _add_reference_model(graph, low_res)
    sampler_inputs["steps"] = step_count
    results = subgraphs.add_sampler_pair(graph, patched_model, model, vae, sampler_inputs)
    subgraphs.add_outputs(graph, *results, result_panel=None, source=low_res, truth=ground_truth)
    return (
        "### Train an APEM\n\nIt teaches the bundled model to cope with far more noise than it was "
        f"trained on, in a minute or two on a CPU.\n\n{DATASET_NOTE}\n\n{SAVED_APEM_NOTE}"
    )


def _add_reference_model(
    graph: Graph, low_res: Output, mask: Output | None = None
) -> _ReferenceOutputs:
    model, positive, negative, latent, vae = graph.add_node(
        "TFDSRReferenceModel", image=low_res, mask=mask
    )
    links = {"positive": positive, "negative": negative, "latent_image": latent}
    return _ReferenceOutputs(model, vae, {**REFERENCE.ksampler_settings, "denoise": 1.0, **links})


def _add_noisy_degradation(graph: Graph, ground_truth: Output, seed: int) -> Output:
    (low_res,) = graph.add_node("TFDSRDegrade", image=ground_truth, seed=seed)
    return graph.add_node("ImageAddNoise", image=low_res, seed=seed, strength=0.2)[0]


# By file stem.
TEMPLATES = {
    "quickstart": build_quickstart,
    "upscale": build_upscale,
    "analyze": build_analyze,
    "tune": build_tune,
    "train_apem": build_train_apem,
}
