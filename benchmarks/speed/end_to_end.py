"""Time each node, the library and the command line, on two inputs 10x apart in pixel count.

    python -m benchmarks.speed.end_to_end [large]

`large` instead upscales a 2000x1500 image through the command line.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

import tfdsr
from benchmarks.speed.timing import (
    benchmark_interleaved,
    measure_peak_gigabytes,
    measure_seconds,
    print_header,
    print_row,
    wrap_with_timer,
)
from scripts.comfyui.in_process import InProcessComfyUI, start_comfyui
from scripts.comfyui.server import PACK_DIRECTORY_NAME, Server
from scripts.environment import ROOT
from tfdsr.image.ops import pil_to_tensor, resize_images, tensor_to_pil

UPSCALE_COMMAND = [sys.executable, "-m", "tfdsr", "upscale"]

Workloads = dict[str, Callable[[], object]]


def benchmark_scaling(workloads_by_side: Mapping[int, Workloads]) -> None:
    """Print each workload's time at two result sides, given `make_workloads` for each side."""
    smaller, larger = workloads_by_side.values()
    print_header("Work", *(f"{side} px result" for side in workloads_by_side), "Ratio")
    for name in smaller:
        smaller[name]()  # warm-up
        seconds = [measure_seconds(workloads[name]) for workloads in (smaller, larger)]
        print_row([name, *(f"{x:.2f} s" for x in seconds), f"{seconds[1] / seconds[0]:.1f}"])


def benchmark_fixed_size(comfyui: InProcessComfyUI, side: int = 4096) -> None:
    """Print the times of the image nodes at `side` pixels, and of work that takes no image."""
    image = _load_sample(side, side)
    source = _load_sample(side // 4, side // 4)
    run_finish = partial(comfyui, "TFDSRFinish", image=image, source=source)
    workloads: Workloads = {
        f"Spectrum Report, {side} px": partial(
            comfyui, "TFDSRSpectrumReport", image=image, source=source
        ),
        f"Color Fix, {side} px": partial(comfyui, "TFDSRColorFix", image=image, reference=source),
        f"Finish, {side} px": run_finish,
        f"Finish, {side} px, `damaged`": partial(run_finish, source_quality="damaged"),
        "`tfdsr upscale --help`": partial(
            subprocess.run, [*UPSCALE_COMMAND, "--help"], capture_output=True, check=True
        ),
        "Timestep Controller": partial(comfyui, "TFDSRTimestepController"),
        "Mini Loader": partial(comfyui, "TFDSRMiniLoader"),
        "Load APEM": partial(comfyui, "TFDSRLoadAPEM"),
    }
    print_header("Work", "Time")
    durations = benchmark_interleaved(*workloads.values(), rounds=1)
    for name, seconds in zip(workloads, durations, strict=True):
        print_row([name, f"{seconds:.2f} s"])


def benchmark_command_line(directory: Path, height: int = 1500, width: int = 2000) -> None:
    """Print the time and peak memory of `tfdsr upscale`. Files are written to `directory`."""
    command = _prepare_command(_load_sample(height, width), directory)
    process = subprocess.Popen(command)
    durations: list[float] = []
    peak_gigabytes = measure_peak_gigabytes(wrap_with_timer(process.wait, durations), process.pid)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    print_header(f"Upscale {width}x{height}", "Time", "Peak memory")
    print_row(["Command line", f"{durations[0]:.1f} s", f"{peak_gigabytes:.2f} GB"])


def read_import_seconds(server: Server) -> float:
    """Return the pack's import time from the log of a started `server`."""
    pattern = rf"([\d.]+) seconds: .*{re.escape(PACK_DIRECTORY_NAME)}"
    return float(re.findall(pattern, server.log_path.read_text())[0])


def _load_sample(height: int, width: int) -> Tensor:
    """Return a bundled image as a (1, height, width, 3) IMAGE."""
    image = pil_to_tensor(Image.open(ROOT / "nodes" / "samples" / "coffee.png"))
    return resize_images(image, (height, width)).clamp(0, 1).movedim(1, -1).contiguous()


def _prepare_command(image: Tensor, directory: Path) -> list[str]:
    """Save `image` in `directory`, and return the command that upscales that file."""
    input_path = directory / f"{image.shape[2]}x{image.shape[1]}.png"
    tensor_to_pil(image[0].movedim(-1, 0)).save(input_path)
    return [*UPSCALE_COMMAND, str(input_path), "-o", str(directory / "result.png")]


def make_workloads(comfyui: InProcessComfyUI, side: int, directory: Path) -> Workloads:
    """Return the workloads for a result of `side` pixels. Files are written to `directory`."""
    image = _load_sample(side, side)
    low_res = _load_sample(side // 4, side // 4)
    reference = image * 0.9
    model = comfyui("TFDSRModelPatch", model=comfyui("TFDSRMiniLoader"))
    sampler_inputs, vae = comfyui.make_mini_inputs(low_res)
    sampler_inputs |= {"model": model, "vae": vae}
    conditioning, _, _, batch_vae = comfyui("TFDSRMiniImage", image=low_res.repeat(2, 1, 1, 1))
    latents = comfyui("VAEEncode", pixels=image, vae=batch_vae)
    return {
        "Reference Model, KSampler, VAE Decode": lambda: comfyui.sample_image(
            *comfyui.load_reference_model(low_res)
        ),
        "Mini Image, KSampler, VAE Decode": partial(comfyui.upscale_with_mini, model, low_res),
        "`tfdsr.upscale`": partial(tfdsr.upscale, low_res.movedim(-1, 1)),
        "`tfdsr upscale`": partial(
            subprocess.run, _prepare_command(low_res, directory), check=True
        ),
        "Frequency Analyzer, 10 steps, decoded": partial(
            comfyui, "TFDSRFrequencyAnalyzer", **{**sampler_inputs, "steps": 10}
        ),
        "Tuner, 3 runs": partial(
            comfyui, "TFDSRTuner", reference=image, budget=3, **sampler_inputs
        ),
        "Train APEM, 1 step": partial(
            comfyui.train_apem, model=model, latents=latents, conditioning=conditioning, steps=1
        ),
        "Degrade": partial(comfyui, "TFDSRDegrade", image=image),
        "Color Fix": partial(comfyui, "TFDSRColorFix", image=image, reference=low_res),
        "Finish": partial(comfyui, "TFDSRFinish", image=image, source=low_res, detail=0.3),
        "Spectrum Report": partial(
            comfyui, "TFDSRSpectrumReport", image=image, source=low_res, truth=reference
        ),
        "Image Quality, PSNR and SSIM": partial(
            comfyui, "TFDSRImageQuality", image=image, reference=reference, metrics="psnr ssim"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Time the nodes, the library and the command line."
    )
    parser.add_argument("benchmark", nargs="?", choices=["large"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if arguments.benchmark == "large":
            benchmark_command_line(directory)
            return
        comfyui = start_comfyui()
        benchmark_scaling({side: make_workloads(comfyui, side, directory) for side in (384, 1216)})
        benchmark_fixed_size(comfyui)
        with Server(directory) as server:  # installs a copy of the pack with no compiled bytecode
            print_row(["Import, as ComfyUI logs it", f"{read_import_seconds(server):.1f} s"])


if __name__ == "__main__":
    main()
