"""TFDSR Reference Model."""

from __future__ import annotations

from comfy_api.latest import io
from torch import Tensor

from ...tfdsr.diffusion.low_res import LowResImages
from ...tfdsr.reference.model import REFERENCE
from ..common.bundled_model import load_bundled_model
from ..common.conversion import merge_mask_as_alpha
from ..common.region_sampling import make_conditioning, make_latent
from ..common.schema import make_bundled_model_inputs, make_bundled_sampler_outputs, make_schema
from .model import ReferenceVAE, TFDSRReference


class ReferenceModelNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return make_schema(
            node_id="TFDSRReferenceModel",
            display_name="TFDSR Reference Model",
            category="models",
            search_aliases=["diffusion upscaler", "super-resolution", "demo model"],
            description="The bundled x4 diffusion upscaler on which the paper's method can be seen.",
            inputs=make_bundled_model_inputs(),
            outputs=[
                io.Model.Output(
                    tooltip="Sample it with euler, simple, 10 steps, cfg 1, denoise 1."
                ),
                *make_bundled_sampler_outputs(),
                io.Vae.Output(display_name="vae", tooltip="Encodes and decodes any image."),
            ],
        )

    @classmethod
    def execute(cls, image: Tensor, mask: Tensor | None = None) -> io.NodeOutput:
        low_res = LowResImages(merge_mask_as_alpha(image, mask))
        condition = REFERENCE.build_condition(low_res.rgb)
        conditioning = make_conditioning(condition)
        latent = make_latent(REFERENCE.get_initial_latent(condition).clone())
        model = load_bundled_model(TFDSRReference)
        return io.NodeOutput(model, conditioning, conditioning, latent, ReferenceVAE(low_res))
