"""A node pack that gives the template tests small random models and an oracle, inside the server."""

import importlib
import runpy
import sys
import zlib
from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import folder_paths
import torch
import torch.nn.functional as F

ROOT = Path(__file__).resolve().parents[3]  # conftest.py links this directory into custom_nodes


def import_script(name):
    """Import from scripts/. ROOT must not stay on sys.path: users' servers do not have it there."""
    sys.path.append(str(ROOT))
    try:
        return importlib.import_module(f"scripts.{name}")
    finally:
        sys.path.remove(str(ROOT))


def write_random_models():
    """Write the smallest files that the core loaders detect as each template's models."""
    models = import_script("comfyui.random_models")
    files = import_script("workflows.model_files")

    def get_path(file):
        return Path(folder_paths.models_dir, file.directory, file.name)

    sd15 = models.make_unet_config("SD15", [1, 1], [1, 0], blocks=1)
    sdxl = models.make_unet_config("SDXL", [1, 1, 1], [0, 2, 10])
    x4 = models.make_unet_config("SD_X4Upscaler", [1] * 4, [0, 1, 0, 0], blocks=1)
    models.write_checkpoint(get_path(files.SD15), "SD15", sd15)
    models.write_checkpoint(get_path(files.SDXL), "SDXL", sdxl)
    models.write_checkpoint(get_path(files.X4), "SD_X4Upscaler", x4)
    models.write_controlnet(get_path(files.SD15_TILE), sd15)
    models.write_controlnet(get_path(files.SDXL_TILE), sdxl)
    models.write_upscaler(get_path(files.ESRGAN))
    return "written"


def make_random_conditioning(clip, text, width):
    """Replace CLIPTextEncode for a checkpoint that has no text encoder."""
    return import_script("comfyui.random_models").make_conditioning(
        width, seed=zlib.crc32(text.encode())
    )


def make_small_supir():
    """Return a MODEL_PATCH for SUPIRApply: core's adapters, for a U-Net 320 wide at every level."""
    from comfy.ldm.supir.supir_modules import ZeroSFT

    class Identity(torch.nn.Module):
        def forward(self, control, features, control_scale):
            return features

    def encode_control(hint, *_):
        return [
            F.avg_pool2d(hint, factor, ceil_mode=True) for factor in [1] * 3 + [2] * 3 + [4] * 4
        ]

    adapters = torch.nn.ModuleList(
        ZeroSFT(4, 320, concat_channels=channels, operations=comfy.ops.manual_cast)
        for channels in [320] * 9 + [0]
    )
    import_script("comfyui.random_models").randomize_parameters(adapters)
    for index in (6, 3):  # the cross-attention adapters
        adapters.insert(index, Identity())
    network = torch.nn.Module()
    network.project_modules = adapters
    network.control_model = encode_control
    return comfy.model_patcher.ModelPatcher(
        network,
        comfy.model_management.get_torch_device(),
        comfy.model_management.unet_offload_device(),
    )


def make_small_seedvr2():
    """Return a two-layer SeedVR2. The core loader accepts only the 3B and 7B sizes."""
    config = {"image_model": "seedvr2", "vid_dim": 128, "heads": 1, "num_layers": 2}
    config |= {"norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True}
    return import_script("comfyui.random_models").create_model("SeedVR2", config)


def write_seedvr2_vae():
    """Write a random VAE for the core loader, and return its file name."""
    from comfy.ldm.seedvr.vae import VideoAutoencoderKLWrapper

    models = import_script("comfyui.random_models")
    file = import_script("workflows.model_files").SEEDVR2_VAE
    with torch.device("meta"):
        shapes = models.get_parameter_shapes("", VideoAutoencoderKLWrapper())
    models.write_safetensors(Path(folder_paths.models_dir, file.directory, file.name), shapes)
    return file.name


def apply_oracle_patch(model, strength, low_gain, high_gain, cutoff, mask):
    """Do what TFDSRModelPatch should, with tests/helpers/oracle.py."""
    # Loaded by path, because ComfyUI has a `tests` package too.
    oracle = runpy.run_path(str(ROOT / "tests" / "helpers" / "oracle.py"))
    config = model.model.model_config.unet_config
    deepest_level = len(config["channel_mult"]) - 1
    skips_per_level = config["num_res_blocks"][0] + 1
    switch_sigma = model.get_model_object("model_sampling").percent_to_sigma(0.5)

    def enhance_skip(features, skip, options):
        is_early = options["sigmas"][0] > switch_sigma
        stage, gain = ("low", low_gain) if is_early else ("high", high_gain)
        level = deepest_level - options["block"][1] // skips_per_level
        weight = oracle["get_level_weight"](level, deepest_level)
        size = options["original_shape"][-2:]
        enhanced = oracle["apply_hlem"](skip, stage, strength * gain, weight, size, cutoff, mask)
        return features, enhanced.to(skip)

    patched = model.clone()
    patches = patched.model_options["transformer_options"].setdefault("patches", {})
    # First, because SUPIR's patch consumes the skip.
    patches["output_block_patch"] = [enhance_skip, *patches.get("output_block_patch", [])]
    return patched


def make_node_class(function, output_type, **input_types):
    class Node:
        RETURN_TYPES = (output_type,)
        FUNCTION = "execute"

        @classmethod
        def INPUT_TYPES(cls):
            return {"required": {name: (value, {}) for name, value in input_types.items()}}

        def execute(self, **inputs):
            return (function(**inputs),)

    return Node


NODE_CLASS_MAPPINGS = {
    "WriteRandomModels": make_node_class(write_random_models, "STRING"),
    "RandomConditioning": make_node_class(
        make_random_conditioning, "CONDITIONING", clip="CLIP", text="STRING", width="INT"
    ),
    "SmallSUPIR": make_node_class(make_small_supir, "MODEL_PATCH"),
    "SmallSeedVR2": make_node_class(make_small_seedvr2, "MODEL"),
    "WriteSeedVR2VAE": make_node_class(write_seedvr2_vae, "STRING"),
    "OraclePatch": make_node_class(
        apply_oracle_patch,
        "MODEL",
        model="MODEL",
        mask="STRING",
        **dict.fromkeys(("strength", "low_gain", "high_gain", "cutoff"), "FLOAT"),
    ),
}
