"""TFDSR Model Patch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from comfy_api.latest import io

from ...tfdsr import APEM, HLEM, Enhancer, Schedule
from ...tfdsr.enhancement.hlem import MASKS, Mask
from ..common.schema import (
    make_apem_input,
    make_cutoff_input,
    make_float_input,
    make_schedule_input,
    make_schema,
)
from ..common.status import send_status
from .hooks import patch_model

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher


class ModelPatchNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        defaults = HLEM()
        return make_schema(
            node_id="TFDSRModelPatch",
            display_name="TFDSR Model Patch",
            category="sampling",
            search_aliases=["HLEM", "APEM", "frequency enhancement", "skip connections", "FreeU"],
            description="Strengthens broad shapes early in a run and fine detail late, inside a U-Net.",
            inputs=[
                io.Model.Input(
                    "model", tooltip="A U-Net model: SD 1.x, SD 2.x, SDXL, x4, or a bundled one."
                ),
                make_float_input(
                    "strength",
                    1.0,
                    0,
                    4,
                    "Scales the whole effect. 0 is exactly the unpatched model.",
                ),
                make_float_input(
                    "low_gain",
                    defaults.low_gain,
                    -3,
                    3,
                    "Acts early, on the skips' broad shapes, so not at all below denoise 0.5. Its "
                    "effect differs between models: TFDSR Tuner finds the value for yours.",
                ),
                make_float_input(
                    "high_gain",
                    defaults.high_gain,
                    -1,
                    1,
                    "Acts late, on the skips' fine detail. For a sure effect on the image, use "
                    "TFDSR Guide's or Finish's detail.",
                ),
                make_cutoff_input(),
                io.Combo.Input(
                    "mask",
                    list(MASKS),
                    default=defaults.mask,
                    tooltip="radial_with_mean is the paper's equation. radial spares each channel's "
                    "mean, so low_gain acts far more strongly. published copies the authors' code "
                    "and ignores cutoff.",
                ),
                make_schedule_input(),
                make_apem_input(),
            ],
            outputs=[io.Model.Output(tooltip="The patched model, for any sampler.")],
            hidden=[io.Hidden.unique_id],  # so that a cached model never reports to another node
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        strength: float,
        low_gain: float,
        high_gain: float,
        cutoff: float,
        mask: Mask,
        schedule: Schedule | None = None,
        apem: APEM | None = None,
    ) -> io.NodeOutput:
        hlem = HLEM(low_gain, high_gain, cutoff, mask)
        enhancer = Enhancer(strength, hlem, schedule or Schedule(), apem)
        send_status("Off: the model is unpatched." if enhancer.is_off else "")
        return io.NodeOutput(patch_model(model, enhancer, report_runs=True))
