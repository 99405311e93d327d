import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms.functional import gaussian_blur

from tests.helpers.images import (
    SAMPLE_NAMES,
    downsample_x4,
    load_sample,
    make_cutout,
    make_line_art,
    make_noise,
)
from tfdsr import TFDSRError, degrade, finish
from tfdsr.degradation.pipeline import compress_jpeg
from tfdsr.finishing import restoration
from tfdsr.image import device_tiles
from tfdsr.image.ops import compute_luma, quantize_to_8bit, resize_images
from tfdsr.metrics.full_reference import compute_psnr_y
from tfdsr.metrics.spectrum import FREQUENCIES, compute_power_spectrum

GROUND_TRUTH = load_sample(side=256)


def attenuate_mid_band(ground_truth):
    """Simulate an upscale model: an intact high band, an attenuated mid band and a color shift."""
    mid_band = gaussian_blur(ground_truth, 9, 1.5) - gaussian_blur(ground_truth, 25, 4.0)
    return (
        (ground_truth - 0.7 * mid_band) * 0.92 + torch.tensor([0.06, 0.03, 0.0]).view(3, 1, 1)
    ).clamp(0, 1)


def measure_high_band_db(images):
    return float(compute_power_spectrum(images)[:, FREQUENCIES > 0.3].mean())


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_finish_restores_clean_source(name):
    ground_truth = load_sample(name, 256)
    before, finished = (
        attenuate_mid_band(ground_truth),
        finish(attenuate_mid_band(ground_truth), downsample_x4(ground_truth)),
    )
    assert finished.trust[0] > 0.75
    assert compute_psnr_y(downsample_x4(finished.images), downsample_x4(ground_truth)) > 43
    assert compute_psnr_y(finished.images, ground_truth) > compute_psnr_y(before, ground_truth) + 5


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_finish_preserves_correct_high_band(name):
    ground_truth = load_sample(name, 256)
    before = attenuate_mid_band(ground_truth)
    result = finish(before, downsample_x4(ground_truth)).images
    assert abs(measure_high_band_db(result) - measure_high_band_db(before)) < 1


DEGRADATIONS = {
    "JPEG": lambda low_res: compress_jpeg(low_res, 80),
    "noise": lambda low_res: quantize_to_8bit(low_res + 6 / 255 * make_noise(*low_res.shape)),
    "gray noise": lambda low_res: quantize_to_8bit(low_res + 8 / 255 * make_noise(64, 64)),
    "blur": lambda low_res: gaussian_blur(low_res, 7, 1.2),
    "degrade": lambda low_res: degrade(low_res, scale=1),
}


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_finish_distrusts_degraded_source(name, degradation):
    ground_truth = load_sample(name, 256)
    source = DEGRADATIONS[degradation](downsample_x4(ground_truth))
    finished = finish(ground_truth * 0.9, source)
    assumed_clean = finish(ground_truth * 0.9, source, source_quality="clean").images
    assert finished.trust[0] < 0.5
    assert compute_psnr_y(finished.images, ground_truth) > max(
        compute_psnr_y(assumed_clean, ground_truth),
        compute_psnr_y(ground_truth * 0.9, ground_truth) + 3,
    )


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_finish_restores_texture_from_jpeg_source(name):
    ground_truth = load_sample(name, 256)
    before, source = (
        attenuate_mid_band(ground_truth),
        compress_jpeg(downsample_x4(ground_truth), 90),
    )
    auto, low_band_only = (
        compute_psnr_y(finish(before, source, source_quality=quality).images, ground_truth)
        for quality in ("auto", "damaged")
    )
    assert auto > low_band_only + 1


@pytest.mark.parametrize(("source_quality", "trust"), [("clean", 1), ("damaged", 0)])
def test_source_quality_overrides_network(source_quality, trust):
    noise = 6 / 255 * make_noise(64, 64)
    source = downsample_x4(GROUND_TRUTH) + noise
    finished = finish(GROUND_TRUTH, source.clamp(0, 1), source_quality=source_quality)
    change = compute_luma(resize_images(finished.images - GROUND_TRUTH, (64, 64)))
    assert finished.trust == [trust]
    assert float((change * noise).sum() / noise.square().sum()) == pytest.approx(trust, abs=0.4)


def test_finish_text_reports_applied_amounts():
    before, source = attenuate_mid_band(GROUND_TRUTH), downsample_x4(GROUND_TRUTH)
    text = finish(before, source, 0.05, source_quality="clean").text
    assert "at 5% strength" in text
    assert "restored 5% of" in text
    assert "detail" not in text
    assert finish(before, source, 0, -0.25, grain=0.5).text == (
        "Scaled the generated detail to 75%. Added the source's grain at 50% strength."
    )
    assert "unchanged" in finish(before, source, 0).text


def test_grain_restores_luma_noise_only():
    image = torch.tensor([0.6, 0.5, 0.4]).view(1, 3, 1, 1).expand(1, 3, 256, 256)
    noise = 5 / 255 * make_noise(1, 3, 64, 64)
    half, full = (
        finish(image, downsample_x4(image) + noise, 0, grain=grain).images - image
        for grain in (0.5, 1)
    )
    assert_close(2 * half, full)
    assert_close(full, full[:, :1].expand_as(full))
    restored = resize_images(full[:, :1], (64, 64))
    assert F.cosine_similarity(restored.flatten(), compute_luma(noise).flatten(), 0) > 0.7
    assert float(full.std() / compute_luma(noise).std()) == pytest.approx(0.8, abs=0.2)


@pytest.mark.parametrize("grid_offset", [0, 3])
def test_grain_omits_jpeg_blocks(grid_offset):
    blocks = F.interpolate(4 / 255 * make_noise(1, 1, 9, 9), scale_factor=8)
    blocks = blocks[..., grid_offset : grid_offset + 64, grid_offset : grid_offset + 64]
    image = torch.full((1, 3, 256, 256), 0.5)
    change = resize_images(finish(image, 0.5 + blocks, 0, grain=1).images - image, (64, 64))
    assert change.std() < 0.2 * blocks.std()


def test_detail_scales_high_band():
    before, low_res = attenuate_mid_band(GROUND_TRUTH), downsample_x4(GROUND_TRUTH)
    gains_db = [
        measure_high_band_db(finish(before, low_res, 0, detail).images)
        - measure_high_band_db(before)
        for detail in (-1, -0.5, 0.5)
    ]
    assert gains_db[0] < -15
    assert gains_db[1] == pytest.approx(-6, abs=0.5)
    assert 2 < gains_db[2] < 3.6  # 3.5, less the peaks that would have been halos
    assert torch.equal(finish(before, low_res, 0, 0).images, before)


OVERCORRECTED = pytest.mark.xfail(strict=True, reason="the high band ends 0.3 dB below the truth's")


@pytest.mark.parametrize("name", [pytest.param("astronaut", marks=OVERCORRECTED), "cat", "coffee"])
def test_finish_corrects_oversharpening_above_source_band(name):
    ground_truth = load_sample(name, 256)
    oversharpened = (
        ground_truth
        + 0.6 * (gaussian_blur(ground_truth, 7, 0.8) - gaussian_blur(ground_truth, 25, 4.0))
    ).clamp(0, 1)
    result = finish(oversharpened, downsample_x4(ground_truth), source_quality="clean").images
    next_octave = (FREQUENCIES > 0.32) & (FREQUENCIES < 0.42)
    before, after = (
        (compute_power_spectrum(x) - compute_power_spectrum(ground_truth))[:, next_octave].mean()
        for x in (oversharpened, result)
    )
    assert after.abs() < before / 2
    assert measure_high_band_db(result) > measure_high_band_db(ground_truth)


@pytest.mark.parametrize(
    "image", [GROUND_TRUTH, make_line_art(background=1)], ids=["photo", "saturated line art"]
)
def test_finish_preserves_correct_image(image):
    assert compute_psnr_y(finish(image, downsample_x4(image)).images, image) > 55


@pytest.mark.parametrize("blur_sigma", [0.7, 1.0])
def test_finish_preserves_generated_texture_in_flat_area(blur_sigma):
    flat = torch.full((1, 3, 256, 256), 0.5)
    textured = flat + 0.05 * gaussian_blur(make_noise(1, 1, 256, 256), 7, blur_sigma)
    result = finish(textured, downsample_x4(flat)).images
    assert measure_high_band_db(result) > measure_high_band_db(textured) - 1


def test_finish_tiles_match_untiled_result(monkeypatch):
    ground_truth = load_sample()[..., :490, :470]
    source = compress_jpeg(resize_images(ground_truth, (181, 174)), 85)
    untiled = finish(attenuate_mid_band(ground_truth), source, 1, 0.3, grain=0.5).images
    monkeypatch.setattr(restoration, "TILE_SIZE", 64)
    monkeypatch.setattr(device_tiles, "MAX_CHUNK_ROWS", 50)
    tiled = finish(attenuate_mid_band(ground_truth), source, 1, 0.3, grain=0.5).images
    assert (tiled - untiled).abs().max() < 0.5 / 255


def test_finish_removes_uniform_shift_to_16bit_precision():
    source = torch.full((1, 3, 16, 16), 0.45)
    result = finish(torch.full((1, 3, 32, 32), 0.5), source).images
    assert (result - 0.45).abs().max() < 1 / 65535


def test_finish_keeps_gray_jpeg_gray():
    gray = GROUND_TRUTH[:, 1:2].expand(-1, 3, -1, -1)
    result = finish(gray**1.2, compress_jpeg(downsample_x4(gray), 70), grain=1).images
    assert (result - result[:, :1]).abs().max() < 1e-5


def test_load_network_leaves_global_random_state_unchanged():
    state = torch.get_rng_state()
    restoration.load_network.__wrapped__(torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), state)


def test_fidelity_is_nearly_linear():
    none, half, full = (
        finish(attenuate_mid_band(GROUND_TRUTH), downsample_x4(GROUND_TRUTH), amount).images
        for amount in (0, 0.5, 1)
    )
    assert (half - (none + full) / 2).abs().mean() < 0.05 * (full - none).abs().mean()


@pytest.mark.parametrize("scale", [1, 1.5, 2, 2.7, 4])
@pytest.mark.parametrize("cropped", [False, True])
def test_finish_supports_any_scale_and_vae_crop(scale, cropped):
    ground_truth = load_sample()[..., :302, 100:378]
    source = resize_images(ground_truth, (round(302 / scale), round(278 / scale))).clamp(0, 1)
    ground_truth = ground_truth[..., 3:299, 3:275] if cropped else ground_truth
    result = finish(attenuate_mid_band(ground_truth), source, source_quality="clean").images
    assert (
        compute_psnr_y(result, ground_truth)
        > compute_psnr_y(attenuate_mid_band(ground_truth), ground_truth) + 7
    )
    assert (
        measure_high_band_db(finish(ground_truth, source, 0, 1).images)
        > measure_high_band_db(ground_truth) + 2
    )


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 5), st.floats(-1, 1))
def test_finish_output_is_in_range_for_any_size(height, width, scale, detail):
    image, source = (
        make_noise(2, 3, height * scale, width * scale).sigmoid(),
        make_noise(1, 1, height, width).sigmoid(),
    )
    result = finish(image, source, 1, detail, grain=1).images
    assert result.shape == image.shape
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize("detail", [0, 1])
def test_finish_adds_no_halo_or_color_to_line_art(detail):
    art = make_line_art()
    bolder = -torch.nn.functional.max_pool2d(-art, 3, 1, 1)
    result = finish(bolder, resize_images(art, (64, 64), "area"), 1, detail, "clean").images
    assert result.max() <= art.max() + 2 / 255
    assert (result - result[:, :1]).abs().max() < 1e-5
    assert compute_psnr_y(result, art) > compute_psnr_y(bolder, art)


def test_region_limits_changes_with_feathered_edge():
    before, region = attenuate_mid_band(GROUND_TRUTH), torch.zeros(1, 1, 64, 64)
    assert "region is empty" in finish(before, downsample_x4(GROUND_TRUTH), region=region).text
    region[..., 32:] = 1
    masked, unmasked = (
        finish(before, downsample_x4(GROUND_TRUTH), 1, 0.5, region=r).images for r in (region, None)
    )
    assert_close(masked[..., :120], before[..., :120], atol=1e-4, rtol=0)
    assert_close(masked[..., 136:], unmasked[..., 136:], atol=1e-4, rtol=0)
    change_fraction = (masked - before).abs().sum((0, 1, 2)) / (unmasked - before).abs().sum(
        (0, 1, 2)
    )
    assert change_fraction.diff().max() < 0.25


def test_finish_restores_alpha_and_ignores_hidden_colors():
    upscaled, low_res = (
        make_cutout(GROUND_TRUTH, hidden_color=1),
        make_cutout(downsample_x4(GROUND_TRUTH), hidden_color=0),
    )
    result = finish(upscaled[:, :3], low_res, source_quality="damaged").images
    assert (result[:, 3:] - upscaled[:, 3:]).abs().mean() < 0.004
    assert ((result - upscaled)[:, :3] * upscaled[:, 3:]).abs().max() < 30 / 255
    assert torch.equal(finish(upscaled, low_res).images[:, 3:], upscaled[:, 3:])


@pytest.mark.parametrize("jpeg_quality", [100, 90, 60])
def test_finish_treats_video_frames_consistently_and_independently(jpeg_quality):
    frames = torch.cat([load_sample()[..., 40:296, 100 + 3 * n : 356 + 3 * n] for n in range(6)])
    sources = torch.cat([compress_jpeg(downsample_x4(x), jpeg_quality) for x in frames.split(1)])
    before = attenuate_mid_band(frames)
    finished = finish(before, sources).images
    edge_gain = finished.diff().square().mean((1, 2, 3)) / before.diff().square().mean((1, 2, 3))
    assert (10 * edge_gain.log10()).diff().abs().max() < 0.5
    assert_close(finished[4:5], finish(before[4:5], sources[4:5]).images)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: finish(downsample_x4(GROUND_TRUTH), GROUND_TRUTH), "larger"),
        (lambda: finish(GROUND_TRUTH, GROUND_TRUTH[..., 30:130, 90:190]), "heavily cropped"),
        (
            lambda: finish(GROUND_TRUTH, GROUND_TRUTH, fidelity=torch.nan),
            r"fidelity must be in \[0, 1\], got nan",
        ),
        (lambda: finish(GROUND_TRUTH, GROUND_TRUTH, grain=2), r"grain must be in \[0, 1\], got 2"),
        (lambda: finish(GROUND_TRUTH, GROUND_TRUTH, source_quality="good"), "auto, clean, damaged"),
        (
            lambda: finish(GROUND_TRUTH.repeat(3, 1, 1, 1), GROUND_TRUTH.repeat(2, 1, 1, 1)),
            "batch of 2",
        ),
    ],
)
def test_finish_rejects_invalid_input(call, cause):
    with pytest.raises(TFDSRError, match=cause):
        call()


def test_finish_accepts_unrelated_source_when_fidelity_is_zero():
    image, unrelated = load_sample(side=256), downsample_x4(load_sample("coffee", 256))
    expected = finish(image, downsample_x4(image), fidelity=0, detail=0.5).images
    assert_close(finish(image, unrelated, fidelity=0, detail=0.5).images, expected)
