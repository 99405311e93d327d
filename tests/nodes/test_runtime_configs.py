"""Every node, in each runtime configuration, against its result in the default configuration."""

import functools

import comfy.model_management
import pytest
import torch

from scripts.comfyui import random_models
from tests.helpers.images import make_noise, randomize_weights
from tests.nodes import runtime_configs
from tests.nodes.model_factories import CONTEXT_DIM, make_narrow_config, make_sampler_inputs
from tfdsr.diffusion.model import Tiling


def run_all_nodes(comfyui, unet, prepare_model):
    executed_ids = set()

    def run_node(node_id, **inputs):
        executed_ids.add(node_id)
        return comfyui(node_id, **inputs)

    dtype = getattr(comfy.model_management, "intermediate_dtype", lambda: torch.float32)()
    low_res, ground_truth, *_ = run_node("TFDSRSamplePhoto")
    low_res = low_res[:, 16:40, 40:72].to(dtype)
    ground_truth = ground_truth[:, 64:160, 160:288].to(dtype)
    mini = prepare_model(run_node("TFDSRMiniLoader"))
    apem = run_node("TFDSRLoadAPEM")
    schedule, *_ = run_node("TFDSRTimestepController")
    patched = run_node("TFDSRModelPatch", model=mini, apem=apem, schedule=schedule)
    run_node("TFDSRMiniImage", image=low_res)
    inputs, vae = comfyui.make_mini_inputs(low_res)
    upscaled = comfyui(
        "VAEDecode", vae=vae, samples=run_node("TFDSRFrequencyAnalyzer", model=patched, **inputs)[0]
    )
    run_node("TFDSRTuner", model=mini, vae=vae, reference=ground_truth, budget=2, **inputs)
    conditioning, _, _, vae = comfyui("TFDSRMiniImage", image=low_res.repeat(2, 1, 1, 1))
    pairs = {
        "latents": comfyui("VAEEncode", pixels=ground_truth, vae=vae),
        "conditioning": conditioning,
    }
    trained, *_ = comfyui.train_apem(
        model=mini, **pairs, steps=1, batch_size=1, file_name="runtime"
    )
    assert trained.amplitude[5].expand.weight.any()
    reference_model = prepare_model(run_node("TFDSRReferenceModel", image=low_res)[0])
    _, reference_inputs, reference_vae = comfyui.load_reference_model(low_res, steps=2)
    unet = prepare_model(unet)
    guided = comfyui(
        "KSampler",
        model=run_node("TFDSRGuide", model=unet),
        **make_sampler_inputs(denoise=0.5, steps=2),
    )
    results = {
        "upscale": upscaled,
        "reference": comfyui.sample_image(reference_model, reference_inputs, reference_vae),
        "guide": guided["samples"] / guided["samples"].abs().max(),
        "finish": run_node("TFDSRFinish", image=upscaled.to(dtype), source=low_res, detail=0.3),
        "one node": run_node("TFDSRUpscale", image=low_res, scale=3.0, detail=0.3),
        "pad": run_node("TFDSRPad", image=low_res, multiple=16),
        "color": run_node("TFDSRColorFix", image=upscaled.to(dtype), reference=low_res),
        "degrade": run_node("TFDSRDegrade", image=ground_truth, severity="light"),
        "psnr": torch.tensor(
            run_node(
                "TFDSRImageQuality",
                image=upscaled.to(dtype),
                reference=ground_truth,
                metrics="psnr ssim",
            )[1]
            / 100
        ),
    }
    assert (
        "nan"
        not in run_node(
            "TFDSRSpectrumReport", image=upscaled.to(dtype), source=low_res, truth=ground_truth
        )[1]
    )
    assert executed_ids | {"TFDSRTrainAPEM"} == {
        name for name in comfyui.classes if name.startswith("TFDSR")
    }
    return results


@functools.cache
def get_default_results(comfyui):
    return run_all_nodes(
        comfyui, random_models.create_model("SD15", make_narrow_config()), lambda model: model
    )


@pytest.mark.parametrize(
    "runtime_config",
    runtime_configs.RUNTIME_CONFIGS,
    ids=lambda runtime_config: runtime_config.__name__,
)
def test_nodes_match_default_runtime(comfyui, runtime_config, monkeypatch):
    unet = random_models.create_model("SD15", make_narrow_config())
    expected = get_default_results(comfyui)
    results = run_all_nodes(comfyui, unet, runtime_config(monkeypatch))
    tolerance_8bit = (
        1.5
        if runtime_config in (runtime_configs.use_autocast, runtime_configs.use_fp16_intermediates)
        else 0.01
    )
    for name, result in results.items():
        assert (result - expected[name]).abs().mean() < tolerance_8bit / 255, name


def test_mini_samples_tiles_and_regions_in_half_precision(comfyui, mini, monkeypatch):
    runtime_configs.use_fp16_intermediates(monkeypatch)
    monkeypatch.setattr(comfyui.get_module("tfdsr.mini.model").MINI, "region", Tiling(40, 16))
    assert (
        comfyui.upscale_with_mini(mini, make_noise(1, 48, 48, 3).sigmoid().half()).isfinite().all()
    )


def compute_gradient(comfyui, model):
    apem = randomize_weights(
        comfyui.get_module("tfdsr").APEM(
            comfyui.get_module("nodes.model_patch.hooks").get_skip_layout(model), 4
        ),
        0.02,
    )
    latents = [{"samples": make_noise(1, 4, 8, 8)}]
    examples = comfyui.get_module("nodes.apem.dataset").split_examples(
        latents, [random_models.make_conditioning(CONTEXT_DIM)]
    )
    with (
        torch.inference_mode(),
        comfyui.get_module("nodes.apem.loss").open_training_loss(model, examples) as loss,
    ):
        loss(comfyui.get_module("tfdsr").Enhancer(apem=apem), 0, 0.7, 0).backward()
    return torch.cat([parameter.grad.flatten() for parameter in apem.amplitude.parameters()])


@pytest.mark.parametrize("free_memory", [2**40, 2**20], ids=["copies on GPU", "copies in RAM"])
def test_training_gradients_match_with_offloaded_weights(comfyui, monkeypatch, free_memory):
    expected = compute_gradient(comfyui, random_models.create_model("SD15", make_narrow_config()))
    model = runtime_configs.use_offloaded_weights(monkeypatch)(
        random_models.create_model("SD15", make_narrow_config())
    )
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_, **__: free_memory)
    torch.testing.assert_close(compute_gradient(comfyui, model), expected, rtol=1e-3, atol=1e-6)


def test_training_reserves_memory_for_sdxl_activations(comfyui, monkeypatch):
    requested_bytes = []
    model = random_models.create_model("SDXL", make_narrow_config("SDXL"), torch.float16)
    monkeypatch.setattr(model.model.diffusion_model, "model_channels", 320)
    monkeypatch.setattr(
        comfy.model_management,
        "load_models_gpu",
        lambda *_, **kwargs: requested_bytes.append(kwargs["minimum_memory_required"]),
    )
    latents = [{"samples": make_noise(1, 4, 128, 128)}]
    examples = comfyui.get_module("nodes.apem.dataset").split_examples(
        latents, [random_models.make_conditioning(CONTEXT_DIM)]
    )
    with comfyui.get_module("nodes.apem.loss").open_training_loss(model, examples):
        assert (
            2.75e9 < requested_bytes[0] < 2 * 2.75e9 + model.model.memory_required((1, 4, 128, 128))
        )
