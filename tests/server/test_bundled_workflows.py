import asyncio
import json
import re
import shutil
import time
import uuid

import aiohttp
import pytest
import torch

from benchmarks.speed.end_to_end import read_import_seconds
from scripts.comfyui.server import Server
from scripts.workflows.build import build_all
from scripts.workflows.schema import find_node_id, workflow_to_prompt
from tests.helpers.images import FIXTURES, ROOT, downsample_x4, load_sample, measure_spectrum_gap
from tests.helpers.workflows import (
    TEMPLATES,
    build_prompt,
    downsample_samples,
    get_verdict,
    make_prompt_node,
    read_output_image,
)
from tfdsr.image.ops import resize_images
from tfdsr.metrics.full_reference import compute_psnr_y


def test_template_files_match_definitions(schemas):
    if "SUPIRApply" not in schemas:
        pytest.skip("the templates are built on the newer ComfyUI")
    assert json.loads(json.dumps(build_all(schemas))) == TEMPLATES
    assert {path.stem for path in ROOT.glob("workflows/*.jpg")} == TEMPLATES.keys()


def test_import_benchmark_finds_pack_in_server_log(server):
    assert read_import_seconds(server) >= 0  # raises if the log has no such line


def render_comparison(server, schemas, workflow):
    prompt = workflow_to_prompt(workflow, schemas)
    keys = [
        find_node_id(prompt, title)
        for title in ("Plain resize", "Result, TFDSR off", "Result, TFDSR on")
    ]
    for key in keys:  # older servers leave cached nodes out of the history, so use new prefixes
        prompt[key] = make_prompt_node(
            "SaveImage", images=prompt[key]["inputs"]["images"], filename_prefix=uuid.uuid4().hex
        )
    outputs = server.run(prompt)
    return [read_output_image(server, outputs[key]) for key in keys]


@pytest.mark.slow
def test_quickstart_finds_both_splits_and_beats_bicubic(server, schemas):
    prompt = build_prompt("quickstart", schemas)
    outputs = server.run(prompt)
    result = read_output_image(server, outputs[find_node_id(prompt, "Result")])
    bicubic = resize_images(downsample_x4(load_sample()), (512, 512))
    assert compute_psnr_y(result, load_sample()) > compute_psnr_y(bicubic, load_sample())
    assert (
        measure_spectrum_gap(result, load_sample())
        < measure_spectrum_gap(bicubic, load_sample()) / 2
    )
    (status,) = outputs[find_node_id(prompt, "TFDSRTimestepController")]["tfdsr_status"]
    assert re.fullmatch(r"From the analysis: phase_until [\d.]+, low_until [\d.]+", status)
    assert re.match("TFDSR on [^;]*is closer to the truth", get_verdict(outputs, prompt))


def test_template_comparisons_share_sampler_inputs():
    for name, workflow in TEMPLATES.items():
        sources = {link[0]: link[1:3] for link in workflow["links"]}
        patched_links, baseline_links = (
            [
                {
                    socket["name"]: sources[socket["link"]]
                    for socket in node["inputs"]
                    if socket["name"] not in ("guider", "model", "reference", "vae")
                }
                for node in workflow["nodes"]
                if node.get("title", "").endswith(f", {label}") and node["type"] != "VAEDecode"
            ]
            for label in ("on", "off")
        )
        assert patched_links == baseline_links
        assert patched_links or name in ("upscale", "upscale_model_finish", "seedvr2_finish")


def test_image_quality_runs_as_output_node(server):
    quality_node = make_prompt_node(
        "TFDSRImageQuality", image=["1", 1], reference=["1", 1], metrics="ssim"
    )
    outputs = server.run(
        {"1": make_prompt_node("TFDSRSamplePhoto", photo="cat"), "2": quality_node}
    )
    assert outputs["2"]["tfdsr_status"][0].startswith("ssim: mean 1.0000")


def test_first_release_workflow_runs(server, schemas):
    workflow = json.loads((FIXTURES / "saved_workflow.json").read_text())
    bicubic, baseline, patched = render_comparison(server, schemas, workflow)
    assert compute_psnr_y(patched, load_sample()) > compute_psnr_y(bicubic, load_sample())
    assert not torch.equal(patched, baseline)


def test_analyzer_curves_follow_seed_under_lru_cache(server, schemas):
    def get_curves(seed):
        prompt = downsample_samples(build_prompt("analyze", schemas, seed=seed), 96)
        # A consumer with unique inputs, so that the analyzer's cached outputs are read again.
        prompt["text"] = make_prompt_node("PreviewAny", source=["label", 0])
        source = [find_node_id(prompt, "TFDSRFrequencyAnalyzer"), 5]
        prompt["label"] = make_prompt_node(
            "StringConcatenate", string_a=source, string_b=str(time.time()), delimiter="|"
        )
        return json.loads(server.run(prompt)["text"]["text"][0].split("|")[0])

    first, second, repeated = map(get_curves, (1, 2, 1))
    assert first == repeated != second
    assert len(first["low"]) == 10


def test_tune_template_runs(server, schemas):
    prompt = downsample_samples(build_prompt("tune", schemas, largest_size=102), 128)
    outputs = server.run(prompt)
    assert get_verdict(outputs, prompt)
    result = read_output_image(server, outputs[find_node_id(prompt, "Result")])
    assert result.shape == (1, 3, 100, 100)


def build_training_prompt(schemas, steps, file_name):
    prompt = build_prompt("train_apem", schemas, width=96, height=96, file_name=file_name)
    trainer = find_node_id(prompt, "TFDSRTrainAPEM")
    prompt[trainer]["inputs"]["steps"] = steps
    return downsample_samples(prompt, 96), trainer


@pytest.mark.slow
def test_trained_apem_gives_same_result_after_restart(server, schemas, tmp_path):
    prompt, trainer = build_training_prompt(schemas, 12, "restart")
    outputs = server.run(prompt | {"text": make_prompt_node("PreviewAny", source=[trainer, 2])})
    expected = read_output_image(server, outputs[find_node_id(prompt, "Result")])
    assert "(-" in outputs["text"]["text"][0]  # the held-out loss fell

    shutil.copytree(server.base_directory / "models" / "tfdsr", tmp_path / "models" / "tfdsr")
    prompt[trainer] = make_prompt_node("TFDSRLoadAPEM", apem_name="restart_00001.safetensors")
    with Server(tmp_path) as restarted:
        assert torch.equal(
            read_output_image(restarted, restarted.run(prompt)[find_node_id(prompt, "Result")]),
            expected,
        )


def test_training_runs_again_only_when_checkpoint_is_deleted(server, schemas):
    prompt, _ = build_training_prompt(schemas, 1, "again")
    file = server.base_directory / "models" / "tfdsr" / "again_00001.safetensors"
    server.run(prompt)
    modification_time = file.stat().st_mtime_ns
    server.run(prompt)
    assert [path.stat().st_mtime_ns for path in file.parent.glob("again*")] == [modification_time]
    file.unlink()
    server.run(prompt)
    assert file.exists()


async def interrupt_after_first_progress(server, prompt, node_id):
    """Queue `prompt`, interrupt it once `node_id` reports progress, and return the prompt's id."""
    timeout = aiohttp.ClientWSTimeout(ws_receive=120)
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{server.url}/ws", timeout=timeout) as websocket,
    ):
        prompt_id = server.queue(prompt)
        async for message in websocket:
            event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
            if event.get("type") == "progress" and event["data"]["node"] == node_id:
                break
    server.request("/interrupt", {})
    return prompt_id


@pytest.mark.parametrize(
    ("name", "node_type"), [("analyze", "TFDSRFrequencyAnalyzer"), ("train_apem", "TFDSRTrainAPEM")]
)
def test_interrupt_stops_running_node(server, schemas, name, node_type):
    prompt = downsample_samples(build_prompt(name, schemas, steps=10_000, width=96, height=96), 96)
    node_id = find_node_id(prompt, node_type)
    prompt_id = asyncio.run(interrupt_after_first_progress(server, prompt, node_id))
    event_type, event = server.wait_for_history(prompt_id)["status"]["messages"][-1]
    assert event_type == "execution_interrupted"
    assert (event["node_id"], event["node_type"]) == (node_id, node_type)


def test_truncated_apem_fails_before_sampling(server, schemas):
    directory = server.base_directory / "models" / "tfdsr"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "cut.safetensors").write_bytes(
        (FIXTURES / "apem_v1.safetensors").read_bytes()[:-9]
    )
    prompt = build_prompt("quickstart", schemas)
    prompt["apem"] = make_prompt_node("TFDSRLoadAPEM", apem_name="cut.safetensors")
    prompt[find_node_id(prompt, "TFDSRModelPatch")]["inputs"]["apem"] = ["apem", 0]
    with pytest.raises(RuntimeError, match=r"TFDSRLoadAPEM.*truncated"):
        server.run(prompt)
