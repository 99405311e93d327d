"""Templates for downloaded models. Each builder adds nodes to a graph and returns its note."""

from __future__ import annotations

from typing import Any

from scripts.workflows import model_files, sd_subgraphs, subgraphs
from scripts.workflows.graph import Graph, Output
from scripts.workflows.sd_subgraphs import Checkpoint
from scripts.workflows.subgraphs import (
    COMPARISON_NOTE,
    DATASET_NOTE,
    MASK_NOTE,
    SAVED_APEM_NOTE,
    UPLOAD_NOTE,
)

_FOOTER = f"\n\n{UPLOAD_NOTE}\n\n{COMPARISON_NOTE}"
_PATCH_NOTE = (
    "Model Patch has the paper's gains. TFDSR Tuner finds better ones for your checkpoint."
)
_GUIDE_NOTE = (
    "Raise **denoise** for new detail, and **fidelity** if shapes or colors then drift. "
    "**detail** makes it sharper or softer."
)


def build_upscale_model_finish(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph)
    upscaled = sd_subgraphs.add_esrgan_upscale(graph, image.source)
    subgraphs.add_finish_comparison(graph, image, upscaled, "model")
    return (
        "### An upscale model, with Finish\n\n**fidelity** restores the texture, text and color "
        "that the model removed. **detail** turns down a result that is too sharp, or turns up a soft "
        f"one. Any upscale model works.\n\n{UPLOAD_NOTE} Transparency is kept.\n\n{MASK_NOTE}"
        "\n\n**Comparison** shows where Finish changed most."
    )


def build_seedvr2_finish(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph)
    (model,) = graph.add_node("UNETLoader", panel="Input", unet_name=model_files.SEEDVR2)
    (vae,) = graph.add_node("VAELoader", panel="Input", vae_name=model_files.SEEDVR2_VAE)
    (resized,) = graph.add_node(
        "ImageScaleBy",
        "Scale",
        panel="Controls",
        image=image.source,
        upscale_method="lanczos",
        scale_by=4.0,
    )
    (padded,) = graph.add_node("SeedVR2Preprocess", resized_images=resized)
    tiling: dict[str, Any] = {"vae": vae, "tile_size": 512, "overlap": 128, "temporal_size": 4096}
    (latent,) = graph.add_node("VAEEncodeTiled", pixels=padded, **tiling)
    positive, negative = graph.add_node("SeedVR2Conditioning", model=model, vae_conditioning=latent)
    settings = sd_subgraphs.make_euler_settings(denoise=1.0, steps=1, cfg=1.0)
    settings["scheduler"] = "simple"
    (latent,) = graph.add_node(
        "KSampler",
        model=model,
        positive=positive,
        negative=negative,
        latent_image=latent,
        **settings,
    )
    (decoded,) = graph.add_node("VAEDecodeTiled", samples=latent, **tiling)
    (upscaled,) = graph.add_node(
        "SeedVR2PostProcessing",
        images=decoded,
        original_resized_images=resized,
        color_correction_method="none",
    )
    subgraphs.add_finish_comparison(graph, image, upscaled, "SeedVR2")
    return (
        "### SeedVR2, with Finish\n\nNeeds a ComfyUI with the SeedVR2 nodes. **fidelity** restores "
        "the source's color, texture and text. Lower **detail** if the result is too sharp."
        f"\n\n{UPLOAD_NOTE} Transparency is kept.\n\n{MASK_NOTE}"
    )


def build_transformer_refine(graph: Graph) -> str:
    image = sd_subgraphs.add_resized_input(graph, 1024)
    (model,) = graph.add_node("UNETLoader", panel="Input", unet_name=model_files.Z_IMAGE)
    (clip,) = graph.add_node(
        "CLIPLoader", panel="Input", clip_name=model_files.Z_IMAGE_TEXT_ENCODER, type="lumina2"
    )
    (vae,) = graph.add_node("VAELoader", panel="Input", vae_name=model_files.Z_IMAGE_VAE)
    (model,) = graph.add_node("ModelSamplingAuraFlow", model=model, shift=3.0)
    guided_model = sd_subgraphs.add_guide(graph, model)
    (positive,) = graph.add_node(
        "CLIPTextEncode",
        "Prompt",
        panel="Controls",
        clip=clip,
        text="a sharp photograph, fine detail",
    )
    (latent,) = graph.add_node(
        "VAEEncode", pixels=sd_subgraphs.add_padding(graph, image.source), vae=vae
    )
    sampler_inputs = {
        "sampler_name": "res_multistep",
        "scheduler": "simple",
        "denoise": 0.4,
        "steps": 8,
        "cfg": 1.0,
        "positive": positive,
        "latent_image": latent,
    }
    sd_subgraphs.add_comparison(graph, image, guided_model, model, vae, sampler_inputs)
    return (
        f"### Refine with Z-Image and Guide\n\n{_GUIDE_NOTE} For Flux or Qwen-Image, swap the "
        f"loaders.{_FOOTER}"
    )


def build_sd15_tile_controlnet(graph: Graph) -> str:
    image = sd_subgraphs.add_resized_input(graph, 768)
    checkpoint = Checkpoint(graph, model_files.SD15)
    patched_model = sd_subgraphs.add_model_patch(graph, checkpoint.model)
    controlnet = sd_subgraphs.add_controlnet_loader(graph, model_files.SD15_TILE)
    padded = sd_subgraphs.add_padding(graph, image.source)
    sampler_inputs = checkpoint.add_img2img_inputs(
        padded, denoise=1.0, steps=20, cfg=5.5, controlnet=controlnet
    )
    sd_subgraphs.add_comparison(
        graph,
        image,
        patched_model,
        checkpoint.model,
        checkpoint.vae,
        sampler_inputs,
        fix_color=True,
    )
    return (
        "### SD1.5 with tile ControlNet\n\nThe closest to the paper: a control branch, denoise 1 "
        f"and a color fix. {_PATCH_NOTE}{_FOOTER}"
    )


def build_sdxl_tile_controlnet(graph: Graph) -> str:
    image = sd_subgraphs.add_resized_input(graph, 1024)
    checkpoint = Checkpoint(graph, model_files.SDXL)
    (patched_model,) = graph.add_node("TFDSRModelPatch", model=checkpoint.model)
    guided_model = sd_subgraphs.add_guide(graph, patched_model)
    controlnet = sd_subgraphs.add_controlnet_loader(graph, model_files.SDXL_TILE)
    padded = sd_subgraphs.add_padding(graph, image.source)
    sampler_inputs = checkpoint.add_img2img_inputs(
        padded, denoise=0.7, steps=20, cfg=5.5, controlnet=controlnet
    )
    sd_subgraphs.add_comparison(
        graph, image, guided_model, checkpoint.model, checkpoint.vae, sampler_inputs
    )
    return f"### SDXL with tile ControlNet\n\n{_GUIDE_NOTE} Give the ControlNet the name below.{_FOOTER}"


def build_hires_fix(graph: Graph) -> str:
    checkpoint = Checkpoint(
        graph, model_files.SD15, "a photograph of a lighthouse on a rocky coast"
    )
    guided_model = sd_subgraphs.add_guide(graph, checkpoint.model)
    (empty_latent,) = graph.add_node("EmptyLatentImage")
    (latent,) = graph.add_node(
        "KSampler",
        "First pass",
        panel="Input",
        model=checkpoint.model,
        latent_image=empty_latent,
        **checkpoint.conditioning,
    )
    (low_res,) = graph.add_node("VAEDecode", samples=latent, vae=checkpoint.vae)
    upscaled = subgraphs.add_resize(graph, sd_subgraphs.add_esrgan_upscale(graph, low_res), 1024)
    sampler_inputs = checkpoint.add_img2img_inputs(upscaled, denoise=0.5, steps=14, cfg=8.0)
    results = subgraphs.add_sampler_pair(
        graph, guided_model, checkpoint.model, checkpoint.vae, sampler_inputs, panel="Controls"
    )
    subgraphs.add_outputs(graph, *results, source=low_res)
    return f"### Hires fix\n\nGuide acts on the second pass. {_GUIDE_NOTE}\n\n{COMPARISON_NOTE}"


def build_sd_x4_upscaler(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph)
    checkpoint = Checkpoint(graph, model_files.X4)
    patched_model = sd_subgraphs.add_model_patch(graph, checkpoint.model)
    positive, negative, latent = graph.add_node(
        "SD_4XUpscale_Conditioning",
        panel="Input",
        images=image.source,
        **checkpoint.conditioning,
        noise_augmentation=0.02,
    )
    sampler_inputs = sd_subgraphs.make_euler_settings(denoise=1.0, steps=20, cfg=4.0)
    sampler_inputs |= {"positive": positive, "negative": negative, "latent_image": latent}
    sd_subgraphs.add_comparison(
        graph,
        image,
        patched_model,
        checkpoint.model,
        checkpoint.vae,
        sampler_inputs,
        is_padded=False,
    )
    return (
        "### Stability's x4 upscaler\n\nRaise `noise_augmentation` for a degraded image. "
        f"{_PATCH_NOTE}{_FOOTER}"
    )


def build_supir(graph: Graph) -> str:
    image = sd_subgraphs.add_resized_input(graph, 1024)
    checkpoint = Checkpoint(graph, model_files.SDXL)
    (supir,) = graph.add_node("ModelPatchLoader", panel="Input", name=model_files.SUPIR)
    padded = sd_subgraphs.add_padding(graph, image.source)
    (model,) = graph.add_node(
        "SUPIRApply",
        model=checkpoint.model,
        model_patch=supir,
        vae=checkpoint.vae,
        image=padded,
    )
    patched_model = sd_subgraphs.add_model_patch(graph, model)
    sampler_inputs = checkpoint.add_img2img_inputs(padded, denoise=1.0, steps=30, cfg=4.0)
    sd_subgraphs.add_comparison(
        graph, image, patched_model, model, checkpoint.vae, sampler_inputs, fix_color=True
    )
    return (
        "### Core SUPIR\n\nNeeds a ComfyUI with the SUPIRApply node. With an SDXL Lightning "
        f"checkpoint, use 10 steps and cfg 1.5. {_PATCH_NOTE}{_FOOTER}"
    )


def build_ultimate_sd_upscale(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph)
    checkpoint = Checkpoint(graph, model_files.SD15)
    guided_model = sd_subgraphs.add_guide(graph, checkpoint.model)
    inputs = {"image": image.original, "vae": checkpoint.vae, **checkpoint.conditioning}
    inputs["upscale_model"] = sd_subgraphs.add_esrgan_loader(graph)
    controls = {"denoise": 0.3, "upscale_by": 2.0, "cfg": 6.0, "steps": 20, "seed": 0}
    for name, value in controls.items():
        node_type = "PrimitiveInt" if isinstance(value, int) else "PrimitiveFloat"
        (inputs[name],) = graph.add_node(node_type, name, panel="Controls", value=value)
    (tile_size,) = graph.add_node("PrimitiveInt", "Tile size", value=512)
    inputs |= {
        "tile_width": tile_size,
        "tile_height": tile_size,
        "sampler_name": graph.add_combo_primitive("sampler_name", "euler"),
        "scheduler": graph.add_combo_primitive("scheduler", "normal"),
    }
    result, baseline = (
        graph.add_node("UltimateSDUpscale", f"Upscale, {label}", model=model, **inputs)[0]
        for label, model in (("on", guided_model), ("off", checkpoint.model))
    )
    sd_subgraphs.add_outputs_with_alpha(
        graph, image._replace(source=image.original), result, baseline
    )
    return (
        "### Ultimate SD Upscale\n\nNeeds the [Ultimate SD Upscale](https://github.com/ssitu/"
        f"ComfyUI_UltimateSDUpscale) pack. Each tile is guided by its own source. {_GUIDE_NOTE} The "
        f"sampler and the tile size are below.{_FOOTER}"
    )


def build_tiled_diffusion(graph: Graph) -> str:
    image = sd_subgraphs.add_resized_input(graph, 1536, from_original=True)
    checkpoint = Checkpoint(graph, model_files.SD15)
    (model,) = graph.add_node("TiledDiffusion", model=checkpoint.model)
    guided_model = sd_subgraphs.add_guide(graph, model)
    controlnet = sd_subgraphs.add_controlnet_loader(graph, model_files.SD15_TILE)
    padded = sd_subgraphs.add_padding(graph, image.source)
    sampler_inputs = checkpoint.add_img2img_inputs(
        padded, denoise=0.45, steps=18, cfg=6.0, controlnet=controlnet
    )
    sd_subgraphs.add_comparison(graph, image, guided_model, model, checkpoint.vae, sampler_inputs)
    return (
        "### TiledDiffusion\n\nNeeds the [TiledDiffusion](https://github.com/shiimizu/"
        f"ComfyUI-TiledDiffusion) pack. {_GUIDE_NOTE}{_FOOTER}"
    )


def build_tune_tile_controlnet(graph: Graph) -> str:
    image = subgraphs.add_image_input(graph, title="A sharp picture")
    ground_truth = subgraphs.add_resize(graph, image.original, 512)
    checkpoint = Checkpoint(graph, model_files.SD15)
    degraded = _add_full_size_degradation(graph, ground_truth)
    controlnet = sd_subgraphs.add_controlnet_loader(graph, model_files.SD15_TILE)
    sampler_inputs = checkpoint.add_img2img_inputs(
        degraded, denoise=1.0, steps=20, cfg=5.5, controlnet=controlnet
    )
    tuned_model = subgraphs.add_tuner(
        graph, checkpoint.model, checkpoint.vae, ground_truth, sampler_inputs
    )
    results = subgraphs.add_sampler_pair(
        graph, tuned_model, checkpoint.model, checkpoint.vae, sampler_inputs
    )
    subgraphs.add_outputs(graph, *results, result_panel=None, truth=ground_truth)
    return (
        "### Find the gains that suit your checkpoint\n\nA sharp image is degraded and downscaled. The "
        "Tuner restores it nine times, including with the patch off and with the paper's gains, and "
        "keeps the closest to the original.\n\n**Afterward** press *Keep as Model Patch*, so that it "
        f"does not tune again.\n\n{UPLOAD_NOTE}"
    )


def build_train_apem_tile_controlnet(graph: Graph) -> str:
    targets = subgraphs.add_image_input(graph, "training set", "Pictures to learn from").original
    checkpoint = Checkpoint(graph, model_files.SD15)
    controlnet = sd_subgraphs.add_controlnet_loader(graph, model_files.SD15_TILE)
    (latents,) = graph.add_node("VAEEncode", pixels=targets, vae=checkpoint.vae)
    hints = _add_full_size_degradation(graph, targets)
    patched_model = subgraphs.add_apem_trainer(
        graph,
        checkpoint.model,
        latents,
        checkpoint.apply_controlnet(controlnet, hints)["positive"],
        file_name="sd15_tile",
        steps=600,
        learning_rate=0.0005,
    )

    image = subgraphs.add_image_input(graph, "coffee", "A picture to try it on", panel="Controls")
    ground_truth = subgraphs.add_resize(graph, image.original, 512)
    degraded = _add_full_size_degradation(graph, ground_truth)
    sampler_inputs = checkpoint.add_img2img_inputs(
        degraded, denoise=1.0, steps=20, cfg=5.5, controlnet=controlnet
    )
    results = subgraphs.add_sampler_pair(
        graph, patched_model, checkpoint.model, checkpoint.vae, sampler_inputs
    )
    subgraphs.add_outputs(graph, *results, result_panel=None, truth=ground_truth)
    return (
        "### Train an APEM for SD1.5 with tile ControlNet\n\nThe sample crops are too small for good "
        f"weights.\n\n{DATASET_NOTE}\n\n{SAVED_APEM_NOTE}"
    )


def _add_full_size_degradation(graph: Graph, ground_truth: Output) -> Output:
    """Degrade `ground_truth`, and upsample the result to the original size."""
    (low_res,) = graph.add_node("TFDSRDegrade", image=ground_truth)
    return graph.add_node("ImageScaleBy", image=low_res, upscale_method="lanczos", scale_by=4.0)[0]


# By file stem.
TEMPLATES = {
    "upscale_model_finish": build_upscale_model_finish,
    "seedvr2_finish": build_seedvr2_finish,
    "transformer_refine": build_transformer_refine,
    "sd15_tile_controlnet": build_sd15_tile_controlnet,
    "sdxl_tile_controlnet": build_sdxl_tile_controlnet,
    "hires_fix": build_hires_fix,
    "sd_x4_upscaler": build_sd_x4_upscaler,
    "supir": build_supir,
    "ultimate_sd_upscale": build_ultimate_sd_upscale,
    "tiled_diffusion": build_tiled_diffusion,
    "tune_tile_controlnet": build_tune_tile_controlnet,
    "train_apem_tile_controlnet": build_train_apem_tile_controlnet,
}
