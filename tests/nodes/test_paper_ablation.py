import shutil
import sys

import pytest
import torch

from benchmarks.quality import paper_ablation
from scripts.comfyui import random_models
from tests.helpers.benchmarks import parse_table, use_random_vgg
from tests.helpers.images import ROOT, randomize_weights
from tests.nodes.model_factories import CONTEXT_DIM, get_unet, get_vae
from tfdsr import HLEM, Schedule
from tfdsr.reference.model import REFERENCE


@pytest.mark.slow
def test_paper_ablation_scores_each_variant_of_x4_upscaler(comfyui, capsys, monkeypatch):
    use_random_vgg(monkeypatch)
    model = get_unet("SD_X4Upscaler")
    layout = comfyui.get_module("nodes.model_patch.hooks").get_skip_layout(model)
    apem = randomize_weights(comfyui.get_module("tfdsr").APEM(layout, 4), 0.05)
    text = random_models.make_conditioning(CONTEXT_DIM)
    upscale = paper_ablation.create_x4_upscaler(
        comfyui, get_vae(3), {"positive": text, "negative": text}, steps=2, cfg=1.0
    )
    paper_ablation.benchmark_variants(
        upscale,
        paper_ablation.build_variants(comfyui, model, HLEM(), Schedule(), apem),
        paper_ablation.load_center_crops(ROOT / "nodes" / "samples", 32)[:1],
        paper_ablation.load_metrics(["psnr", "ssim", "unknown"], torch.device("cpu")),
    )
    rows = parse_table(capsys.readouterr().out)
    scores = {row["Variant"]: (row["psnr"], row["ssim"]) for row in rows}
    assert scores["HLEM"] == scores["HLEM at the paper's gains, `radial_with_mean`"]
    assert (len(scores), len(set(scores.values()))) == (8, 7)


@pytest.mark.slow
def test_paper_ablation_command_defaults_to_reference(comfyui, capsys, monkeypatch, tmp_path):
    use_random_vgg(monkeypatch)
    shutil.copy(ROOT / "nodes" / "samples" / "cat.png", tmp_path)
    options = ["--max-side=32", "--steps=2", "--metrics=psnr", f"--images={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["", *options, f"--control={REFERENCE.weights_path}"])
    paper_ablation.main()
    psnr = {row["Variant"]: row["psnr"] for row in parse_table(capsys.readouterr().out)}
    assert psnr["All weights fine-tuned"] == psnr["Baseline"] != psnr["HLEM and APEM"]
