from dataclasses import asdict, replace

import pytest
import torch
from torch.testing import assert_close

import tfdsr
from tests.helpers.images import downsample_x4, load_sample, make_cutout
from tfdsr.diffusion.source_features import upsample_bicubic
from tfdsr.metrics.full_reference import compute_psnr_y
from tfdsr.reference.model import REFERENCE
from tfdsr.upscaling import create_tuned_enhancer

GROUND_TRUTH = load_sample(side=128)
LOW_RES = downsample_x4(GROUND_TRUTH)


def load_reference(comfyui, low_res=LOW_RES):
    return comfyui.load_reference_model(low_res.movedim(1, -1))


def upscale(comfyui, model, inputs, vae):
    return comfyui.sample_image(model, inputs, vae).movedim(-1, 1)


@pytest.mark.parametrize("low_res", [LOW_RES[..., :25, :19], make_cutout(LOW_RES, hidden_color=0)])
def test_reference_nodes_match_library(comfyui, low_res):
    model, inputs, vae = load_reference(comfyui, low_res)
    apem = comfyui("TFDSRLoadAPEM", apem_name="TFDSR Reference (bundled)")
    schedule, *_ = comfyui("TFDSRTimestepController", **asdict(REFERENCE.schedule))
    patched = comfyui(
        "TFDSRModelPatch", model=model, apem=apem, schedule=schedule, **asdict(REFERENCE.hlem)
    )
    actual = upscale(comfyui, patched, {**inputs, "seed": 3}, vae)
    assert_close(actual, tfdsr.upscale(low_res, seed=3, model="reference"), atol=0.5 / 255, rtol=0)


def test_reference_vae_is_independent_of_source(comfyui):
    _, _, vae = load_reference(comfyui)
    image = load_sample("coffee", 66)
    latent = comfyui("VAEEncode", pixels=image.movedim(1, -1), vae=vae)
    decoded = comfyui("VAEDecode", vae=vae, samples=latent).movedim(-1, 1)
    assert compute_psnr_y(decoded, image[..., 1:-1, 1:-1]) > 50


def test_reference_preview_shows_block_means(comfyui):
    model, inputs, _ = load_reference(comfyui)
    factors = torch.tensor(model.model.latent_format.latent_rgb_factors)
    preview = torch.einsum("bchw,cr->brhw", inputs["latent_image"]["samples"], factors) / 2 + 0.5
    assert (preview - LOW_RES).abs().mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler_name", "scheduler", "steps"),
    [("euler", "normal", 4), ("dpmpp_2m", "karras", 12), ("euler_ancestral", "simple", 50)],
)
def test_reference_works_with_core_samplers(comfyui, sampler_name, scheduler, steps):
    model, inputs, vae = load_reference(comfyui)
    baseline = compute_psnr_y(upscale(comfyui, model, inputs, vae), GROUND_TRUTH)
    inputs |= {"sampler_name": sampler_name, "scheduler": scheduler, "steps": steps}
    assert compute_psnr_y(upscale(comfyui, model, inputs, vae), GROUND_TRUTH) > baseline - 2


@pytest.mark.slow
def test_analyzer_finds_both_splits_on_reference(comfyui):
    model, inputs, vae = load_reference(comfyui, downsample_x4(load_sample("coffee", 256)))
    _, analysis, *_ = comfyui("TFDSRFrequencyAnalyzer", model=model, vae=vae, **inputs)
    assert [split.status for split in analysis.splits.values()] == ["found", "found"]


@pytest.mark.slow
def test_each_quickstart_control_visibly_changes_image():
    """The image and the splits are the quickstart's."""
    enhancer = replace(create_tuned_enhancer(REFERENCE), schedule=tfdsr.Schedule(0.3, 0.6))
    low_res = downsample_x4(load_sample())
    before = tfdsr.upscale(low_res, enhancer, model="reference")
    for field, change in (
        ("schedule", {"low_until": 0.0}),
        ("schedule", {"phase_until": 0.8}),
        ("hlem", {"low_gain": 0.5}),
        ("hlem", {"high_gain": 0.2}),
    ):
        changed = replace(enhancer, **{field: replace(getattr(enhancer, field), **change)})
        after = tfdsr.upscale(low_res, changed, model="reference")
        assert tfdsr.spectrum_report(after, compare=before).comparison.is_visible, change


@pytest.mark.parametrize("side", [16, 24])
def test_reference_stays_near_bicubic_on_icon_sized_input(side):
    ground_truth = load_sample(side=4 * side)
    low_res = downsample_x4(ground_truth)
    result, bicubic = tfdsr.upscale(low_res, model="reference"), upsample_bicubic(low_res)
    assert compute_psnr_y(result, ground_truth) > compute_psnr_y(bicubic, ground_truth) - 2


def test_guide_moves_reference_toward_source(comfyui):
    model, inputs, vae = load_reference(comfyui)
    guided = comfyui("TFDSRGuide", model=model, fidelity=1.0, detail=0.0)
    bicubic = upsample_bicubic(LOW_RES).clamp(0, 1)
    unguided_psnr, guided_psnr = (
        compute_psnr_y(upscale(comfyui, x, inputs, vae), bicubic) for x in (model, guided)
    )
    assert guided_psnr > unguided_psnr
