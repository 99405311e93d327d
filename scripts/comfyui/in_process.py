"""A real ComfyUI with the pack loaded, inside this process. For tests and measurements."""

from __future__ import annotations

import asyncio
import functools
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from scripts.environment import (
    ROOT,
    get_comfyui_directory,
    get_comfyui_options,
    get_package_directory,
)
from scripts.workflows.schema import get_default_values
from tfdsr.mini.model import MINI
from tfdsr.reference.model import REFERENCE


class InProcessComfyUI:
    """Imports ComfyUI and loads the pack, which can be done once per process.

    `options` are added to ComfyUI's command line. `base` is a temporary directory for its models,
    inputs and outputs, and `classes` maps node ids to classes.
    """

    def __init__(self, *options: str) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="tfdsr-")
        self.base_directory = Path(self._temporary_directory.name)
        (self.base_directory / "input").mkdir()
        comfyui_directory = get_comfyui_directory()
        # First on the path, or this repository's `nodes` package would shadow ComfyUI's.
        sys.path[:0] = [str(comfyui_directory), str(get_package_directory(comfyui_directory))]
        _parse_comfyui_options(
            [*get_comfyui_options(), f"--base-directory={self.base_directory}", *options]
        )
        importlib.import_module("utils.install_util")  # before `nodes` puts another `utils` first
        core_nodes = importlib.import_module("nodes")
        asyncio.run(core_nodes.init_builtin_extra_nodes())
        if not asyncio.run(core_nodes.load_custom_node(str(ROOT))):
            raise RuntimeError(f"ComfyUI could not load the pack in {ROOT}. See its log.")
        self.classes: dict[str, Any] = core_nodes.NODE_CLASS_MAPPINGS
        importlib.import_module("comfy.utils").set_progress_bar_enabled(False)

    def get_module(self, name: str) -> Any:
        """Return ComfyUI's instance of the pack's module `name`, such as "nodes.guide.hooks"."""
        package = self.classes["TFDSRModelPatch"].__module__.removesuffix(".nodes.model_patch.node")
        return sys.modules[f"{package}.{name}"]

    def __call__(self, node_id: str, **inputs: Any) -> Any:
        """Run a node, with defaults for omitted widgets. Return its only output, or all of them."""
        node = self.classes[node_id]
        inputs = {**get_default_values(node.INPUT_TYPES()), **inputs}
        with torch.inference_mode():
            result = getattr(node(), node.FUNCTION)(**inputs)
        outputs = getattr(result, "result", result)
        return outputs[0] if len(outputs) == 1 else outputs

    def train_apem(self, **inputs: Any) -> Any:
        """Run TFDSRTrainAPEM, which takes every input as a list."""
        inputs = {**get_default_values(self.classes["TFDSRTrainAPEM"].INPUT_TYPES()), **inputs}
        return self("TFDSRTrainAPEM", **{name: [value] for name, value in inputs.items()})

    def load_reference_model(
        self, low_res: torch.Tensor, **overrides: Any
    ) -> tuple[Any, dict[str, Any], Any]:
        """Return the MODEL, KSampler's other inputs and the VAE, for (B, H, W, 3) `low_res`."""
        model, positive, negative, latent, vae = self("TFDSRReferenceModel", image=low_res)
        links = {"positive": positive, "negative": negative, "latent_image": latent}
        return model, {**REFERENCE.ksampler_settings, **links, **overrides}, vae

    def sample_image(self, model: Any, sampler_inputs: dict[str, Any], vae: Any) -> torch.Tensor:
        """Run KSampler and VAE Decode, and return (B, H, W, channels) images."""
        samples = self("KSampler", model=model, **sampler_inputs)
        image: torch.Tensor = self("VAEDecode", vae=vae, samples=samples)
        return image

    def make_mini_inputs(
        self, low_res: torch.Tensor, **overrides: Any
    ) -> tuple[dict[str, Any], Any]:
        """Return KSampler's inputs without `model`, and the VAE, for (B, H, W, 3) `low_res`."""
        positive, negative, latent, vae = self("TFDSRMiniImage", image=low_res)
        links = {"positive": positive, "negative": negative, "latent_image": latent}
        return {**MINI.ksampler_settings, **links, **overrides}, vae

    def upscale_with_mini(
        self, model: Any, low_res: torch.Tensor, **overrides: Any
    ) -> torch.Tensor:
        """Upscale (B, H, W, 3) `low_res` with a Mini `model` and `overrides` of KSampler's inputs."""
        return self.sample_image(model, *self.make_mini_inputs(low_res, **overrides))


def _parse_comfyui_options(options: list[str]) -> None:
    """comfy.cli_args parses sys.argv when it is first imported."""
    original_argv = sys.argv
    sys.argv = ["main.py", *options]
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("comfy.cli_args")
    sys.argv = original_argv


start_comfyui = functools.cache(InProcessComfyUI)
