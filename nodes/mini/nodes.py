"""TFDSR Mini Loader and TFDSR Mini Image."""

from __future__ import annotations

import numpy as np
import torch
from comfy_api.latest import io
from torch import Tensor

from ...tfdsr.diffusion.low_res import LowResImages
from ...tfdsr.mini.model import MINI
from ..common.bundled_model import load_bundled_model
from ..common.conversion import merge_mask_as_alpha
from ..common.region_sampling import make_conditioning, make_latent
from ..common.schema import make_bundled_model_inputs, make_bundled_sampler_outputs, make_schema
from .model import TFDSRMini
from .vae import CHECKSUM_KEY, MiniVAE


class MiniLoaderNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return make_schema(
            node_id="TFDSRMiniLoader",
            display_name="TFDSR Mini Loader",
            category="models",
            search_aliases=["upscale model", "super-resolution"],
            description="The small x4 diffusion upscaler that comes with this pack.",
            outputs=[io.Model.Output(tooltip="Sample it with euler, 2 steps, cfg 1, denoise 1.")],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(load_bundled_model(TFDSRMini))


class MiniImageNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return make_schema(
            node_id="TFDSRMiniImage",
            display_name="TFDSR Mini Image",
            category="models",
            search_aliases=["upscale conditioning", "super-resolution"],
            description="Prepares an image for TFDSR Mini to upscale x4.",
            inputs=make_bundled_model_inputs(),
            outputs=[
                *make_bundled_sampler_outputs(),
                io.Vae.Output(display_name="vae", tooltip="Decodes this image's latents only."),
            ],
        )

    @classmethod
    def execute(cls, image: Tensor, mask: Tensor | None = None) -> io.NodeOutput:
        low_res = LowResImages(merge_mask_as_alpha(image, mask))
        vae = MiniVAE(low_res)
        condition = MINI.build_condition(low_res.rgb)
        conditioning = make_conditioning(condition, **{CHECKSUM_KEY: vae.checksum})
        # NumPy's zeros occupy no memory until they are written to.
        zeros = np.zeros(MINI.get_initial_latent(condition).shape, np.float32)
        return io.NodeOutput(conditioning, conditioning, make_latent(torch.from_numpy(zeros)), vae)
