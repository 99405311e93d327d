import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.images import (
    SAMPLE_NAMES,
    assert_no_seams,
    downsample_x4,
    load_sample,
    make_line_art,
    make_noise,
    measure_spectrum_gap,
)
from tfdsr import APEM, HLEM, Enhancer, Schedule, SkipLayout, TFDSRError, load_apem, upscale
from tfdsr.diffusion import precision
from tfdsr.diffusion.model import LATENT_CHANNELS, Tiling
from tfdsr.diffusion.source_features import (
    compute_source_features,
    extract_contrast,
    upsample_bicubic,
)
from tfdsr.image.ops import compute_luma, resize_images
from tfdsr.metrics.full_reference import compute_psnr_y
from tfdsr.mini import bilateral_filter, codec
from tfdsr.mini.model import MINI

MIN_PSNR_GAINS = {"astronaut": 2.0, "cat": 0.3, "coffee": 1.2}  # dB


def test_weights_are_under_8_megabytes():
    assert MINI.weights_path.stat().st_size + MINI.apem_path.stat().st_size < 8e6


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_upscale_beats_bicubic_on_held_out_images(name):
    ground_truth = load_sample(name)
    result, bicubic = (
        upscale(downsample_x4(ground_truth)),
        resize_images(downsample_x4(ground_truth), ground_truth.shape[-2:]),
    )
    assert (
        compute_psnr_y(result, ground_truth)
        > compute_psnr_y(bicubic, ground_truth) + MIN_PSNR_GAINS[name]
    )
    assert (
        measure_spectrum_gap(result, ground_truth) < measure_spectrum_gap(bicubic, ground_truth) / 2
    )


def test_bundled_apem_improves_very_noisy_images():
    ground_truth = torch.cat([load_sample(name, 256) for name in SAMPLE_NAMES])
    low_res = (downsample_x4(ground_truth) + 0.2 * make_noise(3, 3, 64, 64)).clamp(0, 1)
    enhancer = Enhancer(hlem=MINI.hlem, apem=load_apem(MINI.apem_path))
    assert (
        compute_psnr_y(upscale(low_res, enhancer), ground_truth).mean()
        > compute_psnr_y(upscale(low_res), ground_truth).mean() + 0.1
    )


def test_upscale_removes_heavy_noise():
    ground_truth = load_sample(side=256)
    low_res = (downsample_x4(ground_truth) + 20 / 255 * make_noise(1, 3, 64, 64)).clamp(0, 1)
    assert (
        compute_psnr_y(upscale(low_res), ground_truth)
        > compute_psnr_y(resize_images(low_res, (256, 256)), ground_truth) + 0.5
    )


def test_upscale_removes_low_frequency_chroma_noise():
    wall = torch.tensor([0.6, 0.5, 0.4]).view(1, 3, 1, 1)
    chroma_noise = resize_images(make_noise(1, 3, 16, 16), (48, 48))
    low_res = (
        wall
        + (4 * (chroma_noise - compute_luma(chroma_noise)) + 4 * make_noise(1, 3, 48, 48, seed=1))
        / 255
    )
    residual, input_noise = (x - compute_luma(x) for x in (upscale(low_res) - wall, low_res - wall))
    assert residual.std() < input_noise.std() / 5


def apply_bilateral_filter_oracle(ycbcr, controls, local_contrast):
    _, height, width = ycbcr.shape
    for pass_index, dilation in enumerate((1, 2, 4, 8)):
        before = ycbcr.clone()
        for plane, y, x in itertools.product(range(3), range(height), range(width)):
            plane_controls = controls[min(plane, 1) :: 2, y, x].tolist()
            total, weights = float(before[plane, y, x]), 1.0
            for dy, dx in set(itertools.product((-dilation, 0, dilation), repeat=2)) - {(0, 0)}:
                other = before[:, min(max(y + dy, 0), height - 1), min(max(x + dx, 0), width - 1)]
                step = (((other - before[:, y, x]) / local_contrast[y, x]) ** 2).tolist()
                distance = math.exp(plane_controls[4]) * step[0] + math.exp(plane_controls[5]) * (
                    step[1] + step[2]
                )
                weight = math.exp(2 * plane_controls[pass_index] - 3 - distance)
                total, weights = total + weight * float(other[plane]), weights + weight
            ycbcr[plane, y, x] = total / weights
    return ycbcr


@pytest.mark.parametrize("size", [(1, 1), (3, 10), (9, 4)])
def test_bilateral_filter_matches_oracle(size):
    ycbcr, controls = (
        make_noise(2, 3, *size) / 2,
        make_noise(2, bilateral_filter.CONTROL_CHANNELS, *size, seed=1),
    )
    local_contrast = make_noise(2, 1, *size, seed=2).abs() + 0.5
    expected = apply_bilateral_filter_oracle(ycbcr[1].clone(), controls[1], local_contrast[1, 0])
    assert_close(
        bilateral_filter.apply_bilateral_filter(ycbcr, controls, local_contrast)[1],
        expected,
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("control_scale", [1, 30, 1e6])
def test_bilateral_filter_never_overshoots(control_scale):
    ycbcr, controls = (
        make_noise(1, 3, 20, 20),
        make_noise(1, bilateral_filter.CONTROL_CHANNELS, 20, 20, seed=1),
    )
    result = bilateral_filter.apply_bilateral_filter(
        ycbcr, controls * control_scale, torch.full((1, 1, 20, 20), 0.1)
    )
    assert ycbcr.min() - 1e-3 <= result.min() < result.max() <= ycbcr.max() + 1e-3


def test_upscale_supports_run_relative_schedule():
    low_res, gains = downsample_x4(load_sample(side=96)), HLEM(2, 0)

    def upscale_with_schedule(low_until, relative_to):
        return upscale(
            low_res, Enhancer(1, gains, Schedule(low_until=low_until, relative_to=relative_to))
        )

    # The second of two steps is at 0.5 of the run, and at the end by noise level.
    assert torch.equal(upscale_with_schedule(0.7, "run"), upscale_with_schedule(1, "model"))
    assert not torch.equal(upscale_with_schedule(0.7, "run"), upscale_with_schedule(0.7, "model"))


@pytest.mark.parametrize(
    "image",
    [make_line_art(), compute_luma(load_sample(side=256))],
    ids=["hatching", "photograph"],
)
def test_upscale_keeps_gray_images_gray(image):
    result = upscale(downsample_x4(image))
    assert (result - result[:, :1]).abs().max() < 0.05 / 255


@pytest.mark.parametrize("color", [(1, 1, 1), (0, 0, 0), (0, 0.7, 0)])
def test_upscale_keeps_flat_color_beside_detail(color):
    low_res = torch.tensor(color, dtype=torch.float32).view(1, 3, 1, 1).repeat(1, 1, 32, 48)
    low_res[..., :16] = downsample_x4(load_sample(side=128))[..., :16]
    assert (upscale(low_res)[..., 84:] - low_res[..., -1:, -1:]).abs().max() < 0.05 / 255


def test_upscale_keeps_identical_frames_identical(monkeypatch):
    monkeypatch.setattr(MINI, "tile", Tiling(40, 16))
    monkeypatch.setattr(MINI, "region", Tiling(48, 16))
    monkeypatch.setattr("tfdsr.diffusion.low_res.MAX_PIXELS", 1000)
    low_res = downsample_x4(load_sample(side=96))
    assert (upscale(low_res.repeat(9, 1, 1, 1)) - upscale(low_res)).abs().max() < 0.1 / 255


def test_bf16_detection_exists_in_pytorch(monkeypatch):
    """If it drops this private name, large images would silently take twice as long."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert precision.should_use_bf16(torch.empty(1, 3, 600, 600))


@pytest.mark.parametrize("name", SAMPLE_NAMES)
@pytest.mark.parametrize("apem", [None, load_apem(MINI.apem_path)], ids=["alone", "with APEM"])
def test_upscale_uses_bf16_only_for_large_images(name, apem, monkeypatch):
    ground_truth, enhancer = load_sample(name, 128), Enhancer(hlem=MINI.hlem, apem=apem)
    fp32_result = upscale(downsample_x4(ground_truth), enhancer)
    monkeypatch.setattr(precision, "_has_bf16", lambda: True)
    assert torch.equal(upscale(downsample_x4(ground_truth), enhancer), fp32_result)
    monkeypatch.setattr(precision, "MAX_FP32_PIXELS", 1000)
    bf16_result = upscale(downsample_x4(ground_truth), enhancer)
    assert 0 < (bf16_result - fp32_result).abs().mean() < 0.25 / 255
    assert (
        compute_psnr_y(bf16_result, ground_truth) > compute_psnr_y(fp32_result, ground_truth) - 0.05
    )


def test_upscale_runs_under_autocast():
    low_res = downsample_x4(load_sample(side=96))
    with torch.autocast("cpu"):
        result = upscale(low_res)
    assert compute_psnr_y(result.float(), upscale(low_res)) > 40


@pytest.mark.parametrize("height", [33, 64, 100])
def test_chunked_decoding_matches_unchunked(height, monkeypatch):
    source, latent = (
        load_sample()[..., :height, :20],
        make_noise(2, LATENT_CHANNELS, height, 20) / 4,
    )
    unsplit = codec.decode_latent(latent.requires_grad_(), source)
    monkeypatch.setattr(codec, "_CHUNK_PIXELS", 1)
    chunked = codec.decode_latent(latent, source)
    assert_close(chunked, unsplit, atol=1e-6, rtol=0)
    assert_close(*(torch.autograd.grad(image.sum(), latent) for image in (chunked, unsplit)))


def test_condition_contains_low_res_image():
    low_res = downsample_x4(load_sample(side=32))
    assert_close(codec.extract_low_res(compute_source_features(low_res)), low_res)


def test_upscale_adds_no_noise_to_gradient():
    top, horizon = torch.tensor([0.25, 0.45, 0.8]), torch.tensor([0.6, 0.75, 0.9])
    sky = torch.lerp(
        top.view(3, 1, 1), horizon.view(3, 1, 1), torch.linspace(0, 1, 384).view(-1, 1)
    )
    sky = sky.expand(1, 3, 384, 384)
    assert compute_luma(upscale(downsample_x4(sky)) - sky).std() < 0.6 / 255


def test_codec_preserves_luma_and_maps_zero_to_bicubic():
    ground_truth = load_sample(side=128)
    low_res = downsample_x4(ground_truth)
    latent = codec.encode_image(ground_truth, low_res)
    assert compute_psnr_y(codec.decode_latent(latent, low_res), ground_truth) > 50
    bicubic = resize_images(low_res, (128, 128)).clamp(0, 1)
    assert_close(codec.decode_latent(torch.zeros_like(latent), low_res), bicubic)


def test_upsample_to_latent_matches_encoding():
    one, other = (
        compute_luma(downsample_x4(load_sample(name, 96))).expand(1, 3, -1, -1)
        for name in SAMPLE_NAMES[:2]
    )
    condition, target_condition = compute_source_features(one), compute_source_features(other)
    change = codec.extract_ycbcr(target_condition) - codec.extract_ycbcr(condition)
    latent, interior = (
        codec.upsample_to_latent(change) / extract_contrast(condition),
        (..., *[slice(2, -2)] * 2),
    )
    expected = codec.encode_image(upsample_bicubic(other), one)
    assert_close(latent[interior], expected[interior], atol=1e-3, rtol=0)


def test_upscale_is_deterministic_and_preserves_global_rng():
    low_res, state = downsample_x4(load_sample(side=96)), torch.get_rng_state()
    assert torch.equal(upscale(low_res, seed=3), upscale(low_res, seed=3))
    assert not torch.equal(upscale(low_res, seed=3), upscale(low_res, seed=4))
    assert not torch.equal(upscale(low_res), upscale(low_res, Enhancer(0)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (31, 1), (25, 19)])
def test_upscale_preserves_color_at_tiny_sizes(size):
    color = torch.tensor([0.8, 0.3, 0.1]).view(1, 3, 1, 1)
    result = upscale(color.expand(1, 3, *size))
    assert_close(result, color.expand(1, 3, size[0] * 4, size[1] * 4), atol=5 / 255, rtol=0)


@pytest.mark.parametrize("hidden_alpha", [0.0, 1 / 255])
def test_upscale_ignores_hidden_colors(hidden_alpha):
    alpha = torch.full((1, 1, 32, 32), hidden_alpha)
    alpha[..., 8:24, 8:24] = 1
    result = upscale(torch.cat([0.6 * alpha.round().expand(1, 3, -1, -1), alpha], 1))
    assert (result[:, :3] - 0.6).abs().mul(result[:, 3:]).max() < 3 / 255


@pytest.mark.parametrize("tiling", ["tile", "region"])
def test_upscale_has_no_tile_seams(tiling, monkeypatch):
    low_res = downsample_x4(load_sample("coffee", 384))
    unsplit = upscale(low_res)
    monkeypatch.setattr(MINI, tiling, Tiling(52, MINI.tile.overlap))
    assert_no_seams(upscale(low_res), unsplit)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: upscale(torch.zeros(1).expand(1, 3, 4000, 4000)), "limit"),
        (lambda: upscale(torch.zeros(1).expand(1, 3, 1, 4_000_000)), "limit"),
        (lambda: upscale(make_noise(1, 3, 8, 8), Enhancer(1e38)), "overflowed"),
        (lambda: upscale(make_noise(1, 3, 8, 8), steps=0), "steps must be >= 1, got 0"),
        (lambda: upscale(make_noise(1, 3, 8, 8), model="large"), "got 'large'"),
        (lambda: upscale(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), "255"),
        (
            lambda: upscale(make_noise(1, 3, 8, 8), Enhancer(apem=APEM(SkipLayout((4,), (0,))))),
            "trained for",
        ),
    ],
)
def test_upscale_rejects_invalid_input(call, cause):
    with pytest.raises(TFDSRError, match=cause):
        call()
