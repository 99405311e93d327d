"""A directory in Picture, queued through the API."""

import asyncio

import aiohttp
import numpy as np
import pytest
from PIL import Image

from benchmarks.speed.upscale_jobs import benchmark_directory
from scripts.comfyui.directory_client import get_job_progress, iterate_job_history
from scripts.workflows.schema import find_node_id
from tests.helpers.benchmarks import assert_positive, parse_table
from tests.helpers.directories import MIXED_RESULTS, describe_images, write_mixed_directory
from tests.helpers.workflows import TEMPLATES, build_prompt, make_prompt_node

# The other templates have no Picture, or pass a batch to a training or analysis node.
UPSCALING_TEMPLATES = [
    name for name in TEMPLATES if not name.startswith(("analyze", "hires_fix", "train", "tune"))
]


def run_job(server, prompt):
    return list(iterate_job_history(server, server.queue(prompt)))


def write_images(server, directory_name, **sides):
    (directory := server.base_directory / "input" / directory_name).mkdir()
    for stem, side in sides.items():
        Image.new("RGB", (side, side), "teal").save(directory / f"{stem}.png")


def build_copy_prompt(photo):
    return {
        "1": make_prompt_node("TFDSRSamplePhoto", photo=photo),
        "2": make_prompt_node("SaveImage", images=["1", 0], filename_prefix=["1", 5]),
    }


def get_final_event(history_entry):
    return history_entry["status"]["messages"][-1]


@pytest.mark.parametrize("name", UPSCALING_TEMPLATES)
def test_upscaling_template_connects_name_transparency_and_region(name):
    picture = TEMPLATES[name]["nodes"][0]
    connected_names = {output["name"] for output in picture["outputs"] if output["links"]}
    assert {"mask", "filename_prefix"} <= connected_names
    assert "region" in connected_names or name == "quickstart"  # which has no Finish


def test_quickstart_saves_each_whole_image_under_its_name(server, schemas):
    write_mixed_directory(server.base_directory / "input" / "holiday")
    history = run_job(server, build_prompt("quickstart", schemas, photo="holiday/"))
    assert describe_images(server.base_directory / "output" / "TFDSR" / "holiday") == MIXED_RESULTS
    statuses = [entry["outputs"]["1"]["tfdsr_status"][0].splitlines()[0] for entry in history]
    assert statuses == [
        "File 1 of 4: holiday/a portrait.jpg.",
        "File 3 of 4: holiday/cutout.png. Skipped 1:",
        "File 4 of 4: holiday/wide.v2.webp. Skipped 1:",
        "Done: 3 of 4 files. Skipped 1:",
    ]
    assert "broken.jpg" in get_job_progress(history[-1])["errors"][0]


def test_repeated_job_runs_again_and_overwrites_nothing(server):
    write_images(server, "twice", **{"a": 8, "b%batch_num%": 8})
    Image.new("RGB", (9, 9)).save(server.base_directory / "input" / "twice" / "a.jpg")
    for _ in range(2):
        run_job(server, build_copy_prompt("twice/"))
    assert len(describe_images(server.base_directory / "output" / "TFDSR" / "twice")) == 6


def test_job_skips_file_that_fails_in_later_node(server, schemas):
    write_images(server, "oversized", a=1000, b=2)
    history = run_job_with_failures(server, schemas, "oversized/")
    assert list(describe_images(server.base_directory / "output" / "TFDSR" / "oversized")) == [
        "b_00001_.png"
    ]
    (error,) = get_job_progress(history[-1])["errors"]
    assert error.startswith("oversized/a.png failed in TFDSRUpscale: The result would be 16000x")


def test_job_stops_when_first_files_all_fail(server, schemas):
    write_images(server, "failing", a=1000, b=1000, c=1000, d=2)
    _, event = get_final_event(run_job_with_failures(server, schemas, "failing/")[-1])
    assert event["exception_message"].startswith("Stopped, because the first 3 files failed.")
    assert not (server.base_directory / "output" / "TFDSR" / "failing").exists()


def run_job_with_failures(server, schemas, photo):
    """At this scale, the Upscale node rejects a 1000 px image."""
    return run_job(server, build_prompt("upscale", schemas, photo=photo, scale=16.0))


def test_job_without_readable_file_fails(server):
    write_images(server, "unreadable")
    (server.base_directory / "input" / "unreadable" / "a.png").write_bytes(b"")
    with pytest.raises(RuntimeError, match=r"No file could be processed.*a\.png"):
        server.run(build_copy_prompt("unreadable/"))


def test_second_directory_in_one_workflow_fails(server):
    write_images(server, "first", a=8, b=8)
    write_images(server, "second", a=8, b=8)
    prompt = build_copy_prompt("first/") | {
        "3": make_prompt_node("TFDSRSamplePhoto", photo="second/"),
        "4": make_prompt_node("PreviewImage", images=["3", 0]),
    }
    first, second = run_job(server, prompt)
    assert "in only one Picture node" in get_final_event(first)[1]["exception_message"]
    assert get_final_event(second)[0] == "execution_interrupted"


async def interrupt_in_second_file(server, prompt, node_id, *, names_first_prompt):
    """Queue `prompt`, interrupt when `node_id` starts for the second time, and return the id."""
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{server.url}/ws?clientId=test") as websocket,
    ):
        prompt_id = server.request("/prompt", {"prompt": prompt, "client_id": "test"})["prompt_id"]
        start_count = 0
        while start_count < 2:
            event = await websocket.receive_json(timeout=120)
            if event["type"] == "executing" and event["data"]["node"] == node_id:
                start_count += 1
        server.request("/interrupt", {"prompt_id": prompt_id} if names_first_prompt else {})
    return prompt_id


@pytest.mark.parametrize("name", ["in last node", "in earlier node", "of finished prompt"])
def test_cancel_stops_job_and_keeps_saved_files(server, name):
    node_id = "blur" if name == "in earlier node" else "2"
    write_images(server, name, **dict.fromkeys("acde", 8))
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), dtype=np.uint8)
    Image.fromarray(noise).save(
        server.base_directory / "input" / name / "b.bmp"
    )  # outlasts the request
    prompt = build_copy_prompt(f"{name}/")
    if node_id == "blur":
        prompt["blur"] = make_prompt_node("ImageBlur", image=["1", 0], blur_radius=3, sigma=1.0)
        prompt["2"]["inputs"]["images"] = ["blur", 0]
    prompt_id = asyncio.run(
        interrupt_in_second_file(
            server, prompt, node_id, names_first_prompt=name == "of finished prompt"
        )
    )
    history = list(iterate_job_history(server, prompt_id))
    assert get_final_event(history[-1])[0] == "execution_interrupted"
    saved_names = describe_images(server.base_directory / "output" / "TFDSR" / name).keys()
    assert {"a_00001_.png"} <= saved_names <= {"a_00001_.png", "b_00001_.png"}


def test_training_gets_one_batch_of_crops_and_upscaling_then_gets_whole_images(server, schemas):
    write_images(server, "dataset", a=100, b=130)
    prompt = build_prompt(
        "train_apem", schemas, steps=1, width=32, height=32, file_name="directory"
    )
    picture_id = find_node_id(prompt, "Pictures to learn from")
    prompt[picture_id]["inputs"]["photo"] = "dataset/"
    for title in ("Result", "TFDSRSpectrumReport"):
        del prompt[find_node_id(prompt, title)]
    prompt["text"] = make_prompt_node(
        "PreviewAny", source=[find_node_id(prompt, "TFDSRTrainAPEM"), 2]
    )
    (entry,) = run_job(server, prompt)
    assert entry["status"]["completed"]
    assert entry["outputs"][picture_id]["tfdsr_status"] == [
        "A batch of 2 central crops, 96 px each."
    ]
    run_job(server, build_copy_prompt("dataset/"))
    results = describe_images(server.base_directory / "output" / "TFDSR" / "dataset")
    assert results == {"a_00001_.png": ("RGB", 100, 100), "b_00001_.png": ("RGB", 130, 130)}


@pytest.mark.slow
def test_directory_benchmark_reports_memory(server, capsys):
    benchmark_directory(server, file_counts=[2], side=8)
    (row,) = parse_table(capsys.readouterr().out)
    assert_positive(row, "Time per file", "Memory, second half")
