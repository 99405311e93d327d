"""Every Stable Diffusion template, run on random-weight files that the core loaders read."""

import copy
import uuid

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from scripts.workflows import model_files
from scripts.workflows.schema import find_node_id
from tests.helpers.images import load_sample, make_cutout
from tests.helpers.workflows import (
    REQUIRED_NODES,
    build_prompt,
    downsample_samples,
    make_prompt_node,
    read_output_image,
)
from tfdsr import finish
from tfdsr.image.ops import resize_images, tensor_to_pil

SMALL_WIDGETS = {
    "steps": 2,
    "budget": 3,
    "width": 32,
    "height": 32,
    "batch_size": 1,
    "largest_size": 64,
}
TILE_WIDGETS = {"tile_width": 64, "tile_height": 64, "tile_overlap": 32, "tile_padding": 0}
TEMPLATE_WIDGETS = {
    "tiled_diffusion": {**TILE_WIDGETS, "largest_size": 96},
    "ultimate_sd_upscale": {**TILE_WIDGETS, "upscale_by": 1.5},
}
# These checkpoints have no text encoder, because the loaders accept none under a gigabyte.
CONTEXT_WIDTHS = {"sd_x4_upscaler": 1024, "sdxl_tile_controlnet": 2048, "supir": 2048}


def run_fixture_node(server, node_type):
    preview = make_prompt_node("PreviewAny", source=["1", 0])
    server.run({"1": make_prompt_node(node_type), "2": preview})


@pytest.fixture(scope="module")
def build_small_prompt(server, schemas):
    """Return a function that builds a template's prompt for small random models."""
    run_fixture_node(server, "WriteRandomModels")

    def build_template_prompt(name, **widgets):
        if missing := REQUIRED_NODES.get(name, set()) - schemas.keys():
            pytest.skip(f"this ComfyUI has no {', '.join(missing)}")
        prompt = build_prompt(
            name, schemas, **{**SMALL_WIDGETS, **TEMPLATE_WIDGETS.get(name, {}), **widgets}
        )
        if "photo" not in widgets:
            prompt = downsample_samples(prompt, 64)
        if name == "transformer_refine":
            replace_loaders_with_sd15(prompt)
        if name == "supir":  # the real adapters fit only a full-width SDXL
            prompt[find_node_id(prompt, "ModelPatchLoader")] = make_prompt_node("SmallSUPIR")
        if name == "seedvr2_finish":
            run_fixture_node(server, "WriteSeedVR2VAE")
            prompt[find_node_id(prompt, "UNETLoader")] = make_prompt_node("SmallSeedVR2")
        if width := CONTEXT_WIDTHS.get(name):
            prompt = edit_nodes(prompt, "CLIPTextEncode", "RandomConditioning", width=width)
        return prompt

    return build_template_prompt


def replace_loaders_with_sd15(prompt):
    """Z-Image's loaders accept nothing under some gigabytes."""
    loader_ids = [
        find_node_id(prompt, title) for title in ("UNETLoader", "CLIPLoader", "VAELoader")
    ]
    for node in prompt.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list) and value[0] in loader_ids:
                node["inputs"][name] = ["sd15", loader_ids.index(value[0])]
    prompt["sd15"] = make_prompt_node("CheckpointLoaderSimple", ckpt_name=model_files.SD15.name)


def edit_nodes(prompt, node_type, new_type=None, **inputs):
    """Return a copy of `prompt` in which every node of `node_type` has `new_type` and `inputs`."""
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        if node["class_type"] == node_type:
            node["class_type"] = new_type or node_type
            node["inputs"] |= inputs
    return prompt


def render_images(server, prompt, *names):
    """Run `prompt`, and return the images of "result" or of the Spectrum Report's named inputs."""
    links = {
        **prompt[find_node_id(prompt, "TFDSRSpectrumReport")]["inputs"],
        "result": prompt[find_node_id(prompt, "Result")]["inputs"]["images"],
    }
    # Unique prefixes, because older servers omit cached nodes from the history.
    savers = {
        name: make_prompt_node("SaveImage", images=links[name], filename_prefix=uuid.uuid4().hex)
        for name in names
    }
    outputs = server.run(prompt | savers)
    images = [read_output_image(server, outputs[name]) for name in names]
    assert all(image.std() > 0.005 for image in images)  # NaN is saved as black
    return images


def load_latents(server, prompt, links):
    """Run `prompt`, and return the latent on each of `links`."""
    prefixes = [uuid.uuid4().hex for _ in links]
    savers = {
        prefix: make_prompt_node("SaveLatent", samples=link, filename_prefix=prefix)
        for prefix, link in zip(prefixes, links, strict=True)
    }
    outputs = server.run(prompt | savers)
    file_names = [outputs[prefix]["latents"][0]["filename"] for prefix in prefixes]
    return [
        load_file(server.base_directory / "output" / name)["latent_tensor"] for name in file_names
    ]


def measure_error(actual, expected):
    """Return the mean absolute difference, in 8-bit values."""
    assert actual.shape == expected.shape
    return float((actual - expected).abs().mean()) * 255


def test_finish_template_matches_library_and_moves_toward_source(server, build_small_prompt):
    prompt = build_small_prompt("upscale_model_finish")
    result, baseline, source = render_images(server, prompt, "result", "compare", "source")
    assert result.shape == baseline.shape == (1, 3, 64, 64)
    result_error, baseline_error = (
        measure_error(resize_images(image, source.shape[-2:]), source)
        for image in (result, baseline)
    )
    assert result_error < 0.9 * baseline_error
    assert measure_error(result, finish(baseline, source).images) < 0.5


@pytest.mark.parametrize(
    "name",
    [
        "transformer_refine",
        "hires_fix",
        "tiled_diffusion",
        pytest.param("sdxl_tile_controlnet", marks=pytest.mark.slow),
    ],
)
def test_guide_template_constrains_low_frequencies(server, build_small_prompt, name):
    prompt = build_small_prompt(name)
    assert measure_error(*render_images(server, prompt, "result", "compare")) > 1
    # Measured on latents, because a random VAE does not preserve low frequencies.
    guided_id, baseline_id = (
        find_node_id(prompt, "Sampler, on"),
        find_node_id(prompt, "Sampler, off"),
    )
    links = [guided_id, 0], [baseline_id, 0], prompt[guided_id]["inputs"]["latent_image"]
    guided, baseline, source = (
        F.adaptive_avg_pool2d(latent, 2) for latent in load_latents(server, prompt, links)
    )
    assert (guided - source).norm() < 0.9 * (baseline - source).norm()


def test_ultimate_sd_upscale_template_differs_only_by_guide(server, build_small_prompt):
    """This node outputs no latent, so the control is a run with Guide's sliders at 0."""
    prompt = build_small_prompt("ultimate_sd_upscale")
    result, baseline = render_images(server, prompt, "result", "compare")
    neutral_prompt = edit_nodes(prompt, "TFDSRGuide", fidelity=0.0, detail=0.0)
    (neutral,) = render_images(server, neutral_prompt, "result")
    assert measure_error(neutral, baseline) == 0
    difference = (result - baseline).abs().mean(1)
    assert F.adaptive_avg_pool2d(difference, 3).min() > 1 / 255  # in every tile


@pytest.mark.parametrize("name", ["sd15_tile_controlnet", "sd_x4_upscaler", "supir"])
def test_patch_template_matches_oracle(server, build_small_prompt, name):
    prompt = build_small_prompt(name)
    result, baseline = render_images(server, prompt, "result", "compare")
    oracle_prompt = edit_nodes(prompt, "TFDSRModelPatch", "OraclePatch")
    (expected,) = render_images(server, oracle_prompt, "result")
    patch_effect = measure_error(baseline, expected)
    assert patch_effect > 0.25
    assert measure_error(result, expected) < patch_effect / 10


def test_template_preserves_alpha_and_odd_size(server, build_small_prompt):
    rgba = make_cutout(load_sample()[..., 100:137, 200:251], hidden_color=0)
    tensor_to_pil(rgba[0]).save(server.base_directory / "input" / "rgba.png")
    prompt = build_small_prompt("sd15_tile_controlnet", photo="rgba.png", largest_size=77)
    (result,) = render_images(server, prompt, "result")
    assert result.shape == (1, 4, 56, 77)
    assert (result[0, 3, 0, 0], result[0, 3, 28, 36]) == (0, 1)


@pytest.mark.slow
def test_seedvr2_template_preserves_alpha_and_odd_size(server, build_small_prompt):
    rgba = make_cutout(load_sample()[..., 60:200:10, 150:320:10], hidden_color=0)
    tensor_to_pil(rgba[0]).save(server.base_directory / "input" / "seedvr2.png")
    prompt = build_small_prompt("seedvr2_finish", photo="seedvr2.png", steps=1)
    result, baseline = render_images(server, prompt, "result", "compare")
    assert (result.shape, baseline.shape) == ((1, 4, 56, 68), (1, 3, 56, 68))
    assert measure_error(result[:, :3], baseline) > 1


def test_face_restorer_recipe_composites_painted_area(server, build_small_prompt):
    """Image Invert has a face restorer's sockets: one image in, one of the same size out."""
    rgba = torch.cat([load_sample(side=32), torch.ones(1, 1, 32, 32)], dim=1)
    tensor_to_pil(rgba[0, :3]).save(server.base_directory / "input" / "face.png")
    rgba[:, 3, 8:24, 8:24] = 0  # the mask editor saves paint as transparency
    tensor_to_pil(rgba[0]).save(server.base_directory / "input" / "clipspace-mask-face.png")
    prompt = build_small_prompt("upscale_model_finish", photo="face.png")
    picture_id, result_id = (find_node_id(prompt, title) for title in ("Picture", "Result"))
    prompt[picture_id]["inputs"]["image"] = "clipspace-mask-face.png"
    finish_id = find_node_id(prompt, "TFDSRFinish")
    prompt["restorer"] = make_prompt_node("ImageInvert", image=prompt[finish_id]["inputs"]["image"])
    links = {"destination": ["restorer", 0], "source": [finish_id, 0], "mask": [picture_id, 4]}
    prompt["blend"] = make_prompt_node(
        "ImageCompositeMasked", **links, x=0, y=0, resize_source=False
    )
    prompt[result_id]["inputs"]["images"] = ["blend", 0]
    result, finished, upscaled = render_images(server, prompt, "result", "image", "compare")
    painted, unpainted = (..., slice(40, 88), slice(40, 88)), (..., slice(0, 24), slice(None))
    assert measure_error(result[painted], 1 - upscaled[painted]) <= 1
    assert measure_error(result[unpainted], finished[unpainted]) == 0
    assert measure_error(finished[painted], upscaled[painted]) < 0.1


def test_tuner_runs_on_tile_controlnet(server, build_small_prompt):
    prompt = build_small_prompt("tune_tile_controlnet")
    ui_output = server.run(prompt)[find_node_id(prompt, "TFDSRTuner")]
    assert ui_output["tfdsr_keep"][0]["type"] == "TFDSRModelPatch"
    assert not ui_output["tfdsr_status"][0].startswith("No visible difference")


def test_trainer_runs_on_tile_controlnet(server, build_small_prompt):
    prompt = build_small_prompt("train_apem_tile_controlnet")
    ui_output = server.run(prompt)[find_node_id(prompt, "TFDSRTrainAPEM")]
    assert ui_output["tfdsr_status"] == ["Saved as sd15_tile_00001.safetensors in models/tfdsr."]
    assert (server.base_directory / "models" / "tfdsr" / "sd15_tile_00001.safetensors").exists()
