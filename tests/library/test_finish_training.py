"""Finish's data generation and training, for a few steps on stub tiles."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts.training import finish_dataset, train_finish
from tests.helpers.benchmarks import use_random_vgg
from tests.helpers.images import load_sample, make_line_art
from tfdsr.finishing.restoration import WEIGHTS_PATH
from tfdsr.image.ops import resize_images, tensor_to_pil
from tfdsr.metrics.full_reference import compute_psnr_y


@pytest.fixture
def crops(monkeypatch, tmp_path):
    random.seed(0)
    torch.manual_seed(0)
    monkeypatch.setattr(finish_dataset, "SHARD_SIZE", 4)
    monkeypatch.setattr(finish_dataset, "load_split", lambda _: [tensor_to_pil(make_line_art()[0])])
    (tmp_path / "tiles").mkdir()
    tensor_to_pil(load_sample()[0]).save(tmp_path / "tiles" / "0.jpg")
    return finish_dataset.CropSampler(tmp_path / "tiles")


@pytest.mark.parametrize("scale", [1, 1.5, 3, 8])
def test_generate_shard_aligns_source_with_target(crops, scale):
    recipe = finish_dataset.Recipe(
        finish_dataset.interpolate_source, (scale,), 1, 0.5, {"clean": 1}
    )
    shard = finish_dataset.generate_shard(crops, recipe, scale)
    source, target = (train_finish.to_float(shard[name]) for name in ("source", "target"))
    assert shard["upscaled"].shape == shard["target"].shape
    assert compute_psnr_y(resize_images(target, source.shape[-2:]), source).min() > 33


def test_train_network_writes_weights_in_shipped_layout(crops, monkeypatch, tmp_path):
    def diffuse(truth, _):
        return finish_dataset.simulate_diffusion(truth, crops.draw_crop(truth.shape[-1]))

    shard = finish_dataset.generate_shard(crops, finish_dataset.Recipe(diffuse, (2,), 1, 0.2), 2)
    save_file(shard, tmp_path / "diffusion_000.safetensors")
    use_random_vgg(monkeypatch)
    monkeypatch.setattr(train_finish, "LPIPS_START_STEP", 0)
    monkeypatch.setattr(train_finish, "LPIPS_CROP_COUNT", 1)
    train_finish.train_network(tmp_path, tmp_path / "run", seconds=1e-6)
    trained, shipped = map(load_file, (tmp_path / "run" / "finish.safetensors", WEIGHTS_PATH))
    assert {k: v.shape for k, v in trained.items()} == {k: v.shape for k, v in shipped.items()}
    assert 0 < trained["head.weight"].abs().max() < 1
    assert WEIGHTS_PATH.stat().st_size < 2**20
