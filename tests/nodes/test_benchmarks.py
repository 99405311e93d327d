"""Each benchmark that needs ComfyUI, on a tiny input. No test bounds a duration."""

import pytest
import torch
from PIL import Image

from benchmarks import render_doc_images
from benchmarks.quality import finish, guide, reference, upscalers
from benchmarks.quality.evaluation import HELP_IMAGE_DIRECTORY, Evaluator
from benchmarks.speed import end_to_end, full_size_models, hlem_gpu, hlem_in_sampler
from benchmarks.speed.sampler_profiling import profile_sampler
from tests.helpers.benchmarks import assert_positive, parse_numbers, parse_table, use_random_vgg
from tests.helpers.images import downsample_x4, load_sample
from tests.nodes.model_factories import get_unet, make_narrow_config
from tfdsr.image.ops import resize_images

pytestmark = pytest.mark.slow


def test_profile_sampler_times_every_hook_call(comfyui):
    model = comfyui("TFDSRGuide", model=comfyui("TFDSRModelPatch", model=get_unet()))
    profile = profile_sampler(comfyui, model, (16, 16), steps=2, cfg=1.0)
    assert len(profile.model_calls) == 2
    assert len(profile.skip_hook_calls) == 2 * 12
    assert len(profile.guide_calls) == 2


def test_hlem_in_sampler_reports_hook_overheads(comfyui, capsys):
    thread_counts = [torch.get_num_threads()]
    hlem_in_sampler.benchmark_hooks(comfyui, get_unet(), [(16, 8)], thread_counts, steps=2)
    (row,) = parse_table(capsys.readouterr().out)
    assert row["Latent"] == "16x8"
    assert_positive(row, "HLEM overhead", "Guide overhead")


def test_hlem_gpu_reports_hook_overheads(comfyui, capsys):
    hlem_gpu.benchmark_model(comfyui, "Narrow", get_unet(), [(16, 8)], steps=2, rounds=1)
    (row,) = parse_table(capsys.readouterr().out)
    assert row["Narrow latent"] == "16x8"
    assert_positive(row, "HLEM overhead", "HLEM and APEM overhead", "Guide overhead")


def test_full_size_step_reports_overhead_with_and_without_apem(comfyui, capsys):
    full_size_models.benchmark_step(comfyui, "SD15", make_narrow_config(), latent_side=8, cfg=1.0)
    rows = parse_table(capsys.readouterr().out)
    assert [row["SD15, 64 px"] for row in rows] == ["HLEM", "HLEM and APEM"]
    assert all(0 < parse_numbers(row["Overhead"])[0] < 100 for row in rows)


def test_full_size_analyzer_times_every_model_call(comfyui, capsys):
    full_size_models.benchmark_analyzer(comfyui, make_narrow_config(), latent_side=8, steps=4)
    (row,) = parse_table(capsys.readouterr().out)
    assert row["Model calls"] == "4"
    assert_positive(row, "Analyzer overhead")


def test_full_size_trainer_reports_peak_memory(comfyui, capsys):
    config = make_narrow_config()
    full_size_models.benchmark_trainer(comfyui, config, latent_side=8, dtype=torch.float32)
    (row,) = parse_table(capsys.readouterr().out)
    assert row["Train APEM"] == "64 px"
    assert_positive(row, "Peak memory")


def test_end_to_end_scaling_runs_in_process_workloads(comfyui, tmp_path, capsys):
    workloads = {side: end_to_end.make_workloads(comfyui, side, tmp_path) for side in (48, 64)}
    del workloads[48]["`tfdsr upscale`"]  # three process starts; tests/library runs this command
    end_to_end.benchmark_scaling(workloads)
    rows = parse_table(capsys.readouterr().out)
    assert len(rows) == 11
    assert list(rows[0]) == ["Work", "48 px result", "64 px result", "Ratio"]


def test_end_to_end_fixed_size_runs_every_workload(comfyui, capsys):
    end_to_end.benchmark_fixed_size(comfyui, side=64)
    rows = parse_table(capsys.readouterr().out)
    assert len(rows) == 8
    assert rows[0]["Work"] == "Spectrum Report, 64 px"


def test_finish_benchmark_corrections_improve_darkened_result(
    comfyui, monkeypatch, tmp_path, capsys
):
    if "ColorTransfer" not in comfyui.classes:
        pytest.skip("this ComfyUI has no ColorTransfer node")

    def upscale_and_darken(low_res):
        return resize_images(low_res, [4 * side for side in low_res.shape[-2:]]).clamp(0, 1) * 0.8

    use_random_vgg(monkeypatch)
    image = load_sample(side=64)
    cases = finish.build_report_cases(image, image, upscale_and_darken, upscale_and_darken)
    cases |= finish.build_held_out_cases(cases, upscale_and_darken)
    corrections = {"Finish": finish.apply_finish, **finish.get_peer_corrections(comfyui)}
    finish.benchmark_corrections(cases, corrections)
    rows = parse_table(capsys.readouterr().out)
    assert len(rows) == 7
    assert all(parse_numbers(rows[0][name])[0] > 1 for name in corrections)
    assert 0 < finish.measure_pan_flicker(image, upscale_and_darken, is_jpeg=True) < 3
    finish.save_finish_help_image({"JPEG": (cases["JPEG 90"], 0)}, tmp_path)
    assert Image.open(tmp_path / "finish.jpg").width > 4 * 42

    low_res = downsample_x4(image)
    evaluation_sets = {"clean": upscalers.EvaluationSet(Evaluator([image]), [low_res])}
    upscalers.benchmark_model("Model", upscale_and_darken, evaluation_sets, low_res)
    alone, finished = (parse_numbers(row["clean"]) for row in parse_table(capsys.readouterr().out))
    assert finished[0] > alone[0] + 1


def test_render_doc_images_writes_every_help_image(comfyui, tmp_path):
    image = resize_images(load_sample(), (128, 128)).clamp(0, 1)
    renderer = render_doc_images.HelpImageRenderer(comfyui, image, downsample_x4(image), tmp_path)
    crops = torch.cat([load_sample(name, 48) for name in ("cat", "coffee")])
    renderer.render_all(crops, crops, training_steps=1)
    # The quality benchmarks render the other two.
    expected = {path.name for path in HELP_IMAGE_DIRECTORY.iterdir()} - {"finish.jpg", "guide.jpg"}
    assert {path.name for path in tmp_path.iterdir()} == expected


def test_reference_benchmark_scores_step_counts_and_splits(comfyui, capsys, monkeypatch):
    use_random_vgg(monkeypatch)
    monkeypatch.setattr(Evaluator, "measure_dino_distance", lambda *_: 0.0)  # a download
    reference.benchmark_step_counts(load_sample(side=64), [1])
    bicubic, one_step, *_ = parse_table(capsys.readouterr().out)
    assert parse_numbers(one_step["clean"])[0] > parse_numbers(bicubic["clean"])[0]
    reference.benchmark_analyzer(comfyui, load_sample(side=32))
    assert [row["Both splits"][2:] for row in parse_table(capsys.readouterr().out)] == ["of 1"] * 3


def test_guide_benchmark_measures_detail_gain(comfyui, capsys):
    guide.benchmark_guide(comfyui, downsample_x4(load_sample(side=64)), {}, steps=3)
    rows = {row["Denoise 0.7, 3 steps"]: row for row in parse_table(capsys.readouterr().out)}
    assert float(rows["Guide, `detail` 0.5"]["Fine detail, dB"]) > 1
