"""Each training script for a step or two, on the bundled sample images."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from scripts.training import finetune_reference, losses, prepare_tiles, train_reference
from scripts.training.batch_degradation import simulate_jpeg
from scripts.training.mini_dataset import MiniDataset
from scripts.training.optimization import orthogonalize_matrices
from scripts.training.train_mini import train_mini
from scripts.training.train_mini_apem import train_mini_apem
from tests.helpers.images import ROOT, load_sample, make_noise
from tfdsr import load_apem
from tfdsr.degradation import pipeline
from tfdsr.mini.model import MINI

SAMPLE = Image.open(ROOT / "nodes" / "samples" / "coffee.png").convert("RGB")
DATASET = MiniDataset([SAMPLE], [SAMPLE], [SAMPLE])
ONE_STEP_SECONDS = 1e-6


@pytest.fixture(autouse=True)
def untrained_lpips(monkeypatch):
    """VGG16 is a 500 MB download, so a pixel distance replaces its features."""
    monkeypatch.setattr(losses.lpips_vgg, "extract_features", lambda images: images)
    monkeypatch.setattr(losses.lpips_vgg, "compute_distance", lambda a, b: (a - b).square())


def run_main(script, monkeypatch, *arguments):
    options = ["--device=cpu", f"--seconds={ONE_STEP_SECONDS}"]
    monkeypatch.setattr(sys, "argv", ["script", *options, *map(str, arguments)])
    script.main()


def assert_weights_changed(path, start_path):
    weights, start = load_file(path), load_file(start_path)
    assert all(weight.isfinite().all() for weight in weights.values())
    assert not torch.equal(weights["out.2.bias"], start["out.2.bias"])


def test_reference_scripts_train_resume_and_finetune(tmp_path, monkeypatch):
    tiles, weights = tmp_path / "tiles", tmp_path / "reference.safetensors"
    tiles.mkdir()
    (tile,) = prepare_tiles.cut_tiles(SAMPLE)
    tile.save(tiles / "0.jpg")
    options = [
        tiles,
        weights,
        "--widths",
        32,
        32,
        "--batch-pixels=1",
        "--crop-sizes=128",
        "--no-compile",
    ]
    run_main(train_reference, monkeypatch, *options)
    first_step_count = torch.load(weights.with_suffix(".checkpoint"))[0]
    run_main(train_reference, monkeypatch, *options, "--seconds=0.5")
    assert torch.load(weights.with_suffix(".checkpoint"))[0] > first_step_count

    for target in ("apem", "control"):
        paths = [tiles, weights, tmp_path / f"{target}.safetensors"]
        run_main(
            finetune_reference, monkeypatch, target, *paths, "--batch-pixels=1", "--crop-sizes=128"
        )
    assert load_apem(tmp_path / "apem.safetensors").amplitude[0].expand.weight.any()
    assert_weights_changed(tmp_path / "control.safetensors", weights)


def test_train_mini_updates_weights(tmp_path):
    train_mini(DATASET, MINI.weights_path, tmp_path / "mini.safetensors", ONE_STEP_SECONDS)
    assert_weights_changed(tmp_path / "mini.safetensors", MINI.weights_path)


def test_train_mini_apem_writes_trained_file(tmp_path):
    path = tmp_path / "apem.safetensors"
    train_mini_apem(DATASET, path, steps=1, max_noise_std=0.25, example_count=2)
    assert load_apem(path).amplitude[5].expand.weight.any()


def test_cut_tiles_covers_image_with_equal_tiles():
    image = ImageOps.fit(SAMPLE, (1024, 512))
    tiles = [np.asarray(tile) for tile in prepare_tiles.cut_tiles(image)]
    assert np.array_equal(np.hstack(tiles), np.asarray(image))


def test_orthogonalize_matrices_brings_singular_values_near_one():
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(make_noise(3, 16, 48)))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


def test_batched_jpeg_approximates_libjpeg(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.0)  # selects 4:2:0 chroma
    image = load_sample(side=64)
    expected = pipeline.compress_jpeg(image, 30)
    actual = simulate_jpeg(image, torch.full((1, 1, 1, 1), 30.0))
    assert (actual - expected).abs().mean() < (image - expected).abs().mean() / 4
