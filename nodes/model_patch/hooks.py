"""Attach an enhancer to a ComfyUI model."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, UNetModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...tfdsr import APEM, Enhancer, SkipLayout, Stage, TFDSRError
from ..common.hooks import SharedHook
from ..common.sigmas import get_cached_sigma_list, get_call_sigmas, sigmas_to_progress
from ..common.status import format_run_summary, get_current_node_id, log_status

if TYPE_CHECKING:
    from comfy.model_base import BaseModel
    from comfy.patcher_extension import WrapperExecutor
    from comfy.samplers import CFGGuider

    from ..common.types import ModelOptions, TransformerOptions

KEY = "tfdsr"


def get_skip_layout(model: ModelPatcher) -> SkipLayout:
    """Return the channel count and level of each skip connection. Raise if there is no U-Net."""
    unet = model.model.diffusion_model
    unet = getattr(unet, "_orig_mod", unet)  # other packs compile it in place
    if not isinstance(unet, UNetModel):
        raise TFDSRError(
            f"TFDSR works on a U-Net's skips, and {type(model.model).__name__} "
            f"({type(unet).__name__}) has none. It supports SD 1.x, SD 2.x, SDXL, the SD x4 "
            "upscaler, SVD and the bundled models. For other models use TFDSR Guide, or "
            "TFDSR Finish afterward."
        )
    skips = []
    level = 0
    for block in unet.input_blocks:
        first_layer = cast(torch.nn.Sequential, block)[0]
        if isinstance(first_layer, Downsample) or getattr(first_layer, "updown", False):
            level += 1
        skips.append((cast(int, first_layer.out_channels), level))
    return SkipLayout.from_encoder(skips)


def is_patched(model: ModelPatcher) -> bool:
    wrappers = model.model_options["transformer_options"].get("wrappers", {})
    return KEY in wrappers.get(WrappersMP.APPLY_MODEL, ())


def patch_model(
    model: ModelPatcher, enhancer: Enhancer, *, report_runs: bool = False
) -> ModelPatcher:
    """Return a clone of `model` that samples with `enhancer`.

    With `report_runs`, each sampling run updates the status of the node that is executing now.
    """
    layout = get_skip_layout(model)
    if enhancer.apem is not None:
        enhancer.apem.validate_layout(layout)
    patched: ModelPatcher = model.clone()
    if enhancer.is_off:
        return patched
    options = patched.model_options
    attach_enhancer(options, enhancer, layout)
    if report_runs:
        hook = _RunStatusHook(enhancer, get_current_node_id())
        add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, hook, options, is_model_options=True)
    if enhancer.apem is not None:
        patchers = patched.get_additional_models_with_key(KEY)
        patched.set_additional_models(KEY, [*patchers, _create_apem_patcher(enhancer.apem)])
    return patched


def attach_enhancer(model_options: ModelOptions, enhancer: Enhancer, layout: SkipLayout) -> None:
    """Register `enhancer` in `model_options`, in place."""
    hook = _EnhancerHook(enhancer, layout)
    add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, hook, model_options, is_model_options=True)


@dataclass(frozen=True, eq=False)
class _EnhancerHook(SharedHook):
    """An APPLY_MODEL wrapper that adds an output block patch for each model call's stage."""

    enhancer: Enhancer
    layout: SkipLayout

    def __call__(
        self,
        executor: WrapperExecutor,
        x: Tensor,
        sigma: Tensor,
        c_concat: Tensor | None,
        c_crossattn: Tensor | None,
        control: object,
        options: TransformerOptions,
        **conds: object,
    ) -> Tensor:
        # Read on each call, since a downstream node can replace model_sampling.
        progress = sigmas_to_progress(
            get_call_sigmas(sigma, options),
            self.enhancer.schedule.relative_to,
            cast("BaseModel", executor.class_obj).model_sampling,
            options.get("sample_sigmas"),
        )
        stage = self.enhancer.stage(progress, x.device)
        # With a callable object in place of a partial, torch up to 2.7 recompiles on every step.
        block_patch = partial(_enhance_skip, self.enhancer, self.layout, stage)
        options, patch_index = _insert_block_patch(options, block_patch)

        apply_model: Callable[..., Tensor] = executor
        if "torch.compile" in options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, ()):
            # TorchCompileModel drops every guard on the options, and would reuse a graph traced
            # with other settings or none. The names of keyword arguments are still guarded.
            conds[f"{KEY} {patch_index} {_format_graph_key(self.enhancer)}"] = None
            if torch.__version__ < "2.8":  # a changed setting would become an untraceable symbol
                apply_model = torch._dynamo.config.patch(specialize_float=True)(executor)
        return apply_model(x, sigma, c_concat, c_crossattn, control, options, **conds)


def _insert_block_patch(
    options: TransformerOptions, block_patch: Callable[..., object]
) -> tuple[TransformerOptions, int]:
    """Return a copy of `options` that includes `block_patch`, and the index of that patch.

    TFDSR's patches run first, in the order of their nodes, because SUPIR's consumes the skip.
    """
    patches = options.get("patches", {})
    block_patches = [*patches.get("output_block_patch", ()), block_patch]
    block_patches.sort(key=lambda patch: getattr(patch, "func", None) is not _enhance_skip)
    options = {**options, "patches": {**patches, "output_block_patch": block_patches}}
    return options, block_patches.index(block_patch)


def _enhance_skip(
    enhancer: Enhancer,
    layout: SkipLayout,
    stage: Stage,
    h: Tensor,
    skip: Tensor,
    options: TransformerOptions,
) -> tuple[Tensor, Tensor]:
    # operator.index specializes a symbolic size. Otherwise torch 2.4 retraces on every step.
    height, width = map(operator.index, options["original_shape"][-2:])
    return h, enhancer(skip, layout, options["block"][1], stage, (height, width))


def _format_graph_key(enhancer: Enhancer) -> str:
    """Return a string of every setting that a compiled graph treats as a constant."""
    weights = None
    if enhancer.apem is not None:
        weights = [(weight.shape, weight.device) for weight in enhancer.apem.phase[0].parameters()]
    return f"{enhancer.strength} {enhancer.hlem} {weights}"


def _create_apem_patcher(apem: APEM) -> ModelPatcher:
    """Wrap `apem` so that ComfyUI's memory management loads, counts and offloads its weights."""
    patcher = ModelPatcher(
        torch.nn.Sequential(apem),
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )
    # Multi-GPU sampling calls this to create a patcher for each additional device.
    patcher.cached_patcher_init = (lambda **_: _create_apem_patcher(copy.deepcopy(apem)), ())
    return patcher


@dataclass(frozen=True, eq=False)
class _RunStatusHook(SharedHook):
    """A SAMPLER_SAMPLE wrapper that reports in how many steps each setting is active."""

    enhancer: Enhancer
    node_id: str | None

    def __call__(
        self,
        executor: WrapperExecutor,
        guider: CFGGuider,
        sigmas: Tensor,
        *args: object,
        **kwargs: object,
    ) -> object:
        progress = sigmas_to_progress(
            get_cached_sigma_list(sigmas)[:-1],
            self.enhancer.schedule.relative_to,
            guider.inner_model.model_sampling,
            sigmas,
        )
        log_status(_format_status(self.enhancer, progress), self.node_id)
        return executor(guider, sigmas, *args, **kwargs)


def _format_status(enhancer: Enhancer, progress: list[float]) -> str:
    stage_steps = enhancer.schedule.count_steps_per_stage(progress)
    step_counts: dict[str, float] = {}
    if enhancer.hlem.low_gain:
        step_counts["low_gain"] = stage_steps.low
    if enhancer.hlem.high_gain:
        step_counts["high_gain"] = stage_steps.high
    if enhancer.apem is not None:
        step_counts["APEM's phase"] = stage_steps.phase
        step_counts["APEM's amplitude"] = stage_steps.amplitude

    text = format_run_summary(len(progress), step_counts)
    if inactive := [name for name, count in step_counts.items() if not count]:
        text += f" {' and '.join(inactive)} could not act, since no step fell in that stage."
    if "low_gain" in inactive:
        text += " Below denoise 0.5, use TFDSR Guide."
    if enhancer.hlem.mask == "published":
        text += " The published mask ignores cutoff."
    return text
