"""Attach a guide to any ComfyUI model's sampling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from torch import Tensor

from ...tfdsr import Guide, TFDSRError
from ...tfdsr.guide import GuidedRun, validate_latents
from ..common.hooks import SharedHook
from ..common.sigmas import get_cached_sigma_list, sigmas_to_progress
from ..common.status import format_run_summary, get_current_node_id, log_status
from ..mini.model import MiniLatentFormat
from .source import Source, select_source

if TYPE_CHECKING:
    from comfy.latent_formats import LatentFormat
    from comfy.model_patcher import ModelPatcher
    from comfy.patcher_extension import WrapperExecutor
    from comfy.samplers import CFGGuider

    from ..common.types import HookArguments, ModelOptions, SamplerCallback

# The key of both wrappers, and of the list of a run's change functions in its model options.
KEY = "tfdsr_guide"
# A latent counts as clean from here down. Stable Diffusion's sigma_min, where LaplaceScheduler
# ends, is 0.029.
_CLEAN_SIGMA = 0.03
# ComfyUI 0.3.75 has no spacial_downscale_ratio, and 0.30.0 gives 8 for the first two.
_DOWNSCALE_RATIOS = {
    "SD_X4": 4,
    "HunyuanImage21Refiner": 16,
    "ChromaRadiance": 1,
    "SC_B": 4,
    "Flux2": 16,
    "Wan22": 16,
    "HunyuanVideo15": 16,
    "HunyuanImage21": 32,
    "LTXV": 32,
    "SC_Prior": 42,
}


def guide_model(model: ModelPatcher, guide: Guide, source: Tensor | None) -> ModelPatcher:
    """Return a clone of `model` that samples with `guide`.

    `source` is a latent in the VAE's space, or None to use the sampler's starting latent.
    """
    _validate_latent_format(model.model.latent_format)
    guided: ModelPatcher = model.clone()
    if guide.fidelity == guide.detail == 0:
        return guided

    options = guided.model_options
    hook = _GuideSamplerHook(guide, source, get_current_node_id())
    add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, hook, options, is_model_options=True)
    if not get_wrappers_with_key(WrappersMP.PREDICT_NOISE, KEY, options, is_model_options=True):
        add_wrapper_with_key(
            WrappersMP.PREDICT_NOISE, KEY, _predict_with_guide, options, is_model_options=True
        )
    return guided


@dataclass(frozen=True, eq=False)
class _GuideSamplerHook(SharedHook):
    """A SAMPLER_SAMPLE wrapper. It creates all of a run's state when that run starts."""

    guide: Guide
    source: Tensor | None
    node_id: str | None

    def __call__(
        self,
        executor: WrapperExecutor,
        guider: CFGGuider,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: SamplerCallback | None,
        noise: Tensor,
        start_latent: Tensor,
        denoise_mask: Tensor | None,
        *args: object,
    ) -> Tensor:
        def run_sampler(extra_args: dict[str, Any], callback: SamplerCallback | None) -> Tensor:
            samples: Tensor = executor(
                guider, sigmas, extra_args, callback, noise, start_latent, denoise_mask, *args
            )
            return samples

        validate_latents(start_latent, None)
        padded_sigmas = get_cached_sigma_list(sigmas)
        run_sigmas = _strip_zero_padding(padded_sigmas)
        if len(run_sigmas) < 2:
            return run_sampler(extra_args, callback)
        if _is_unsampling(run_sigmas):
            log_status("The last run was unsampling, which Guide leaves unchanged.", self.node_id)
            return run_sampler(extra_args, callback)

        adds_noise = padded_sigmas[0] > 0 and bool(noise.any())
        run, source = self._start_run(
            guider, run_sigmas, start_latent, denoise_mask, adds_noise=adds_noise
        )
        tracker = _RunTracker(run, callback)
        options = extra_args["model_options"]
        options = {**options, KEY: [*options.get(KEY, ()), tracker.compute_change]}
        result = run_sampler({**extra_args, "model_options": options}, tracker.report_step)

        # Of the parts of a split run, only the one that crosses _CLEAN_SIGMA applies detail.
        is_already_clean = run_sigmas[0] <= _CLEAN_SIGMA and not adds_noise
        applies_detail = (
            self.guide.detail != 0
            and _ends_clean(run_sigmas)
            and not is_already_clean
            and not tracker.has_stopped_early(result, denoise_mask)
        )
        if applies_detail:
            change = run.last_change(result)
            result = result + (change if denoise_mask is None else change * denoise_mask)
            # The callback stores the last prediction, for denoised_output.
            tracker.report_step(len(sigmas) - 2, result, result, len(sigmas) - 1)
        status = _format_status(
            self.guide,
            tracker,
            len(run_sigmas) - 1,
            source.missing_reason,
            applies_detail=applies_detail,
        )
        log_status(status, self.node_id)
        return result

    def _start_run(
        self,
        guider: CFGGuider,
        run_sigmas: list[float],
        start_latent: Tensor,
        denoise_mask: Tensor | None,
        *,
        adds_noise: bool,
    ) -> tuple[GuidedRun, Source]:
        base_model = guider.inner_model
        progress = None
        if self.guide.schedule.relative_to == "model":
            progress = sigmas_to_progress(run_sigmas[:-1], "model", base_model.model_sampling, None)
        source = select_source(
            guider,
            self.source,
            start_latent,
            denoise_mask,
            adds_noise=adds_noise,
            is_full_denoise=run_sigmas[0] >= 0.99 * float(base_model.model_sampling.sigma_max),
        )
        run = self.guide.run(
            run_sigmas,
            start_latent,
            source.latent,
            progress,
            finishes=_ends_clean(run_sigmas),
            source_mask=source.mask,
            downscale_ratio=_get_downscale_ratio(base_model.latent_format),
        )
        return run, source


def _predict_with_guide(
    executor: WrapperExecutor,
    x: Tensor,
    sigma: Tensor,
    model_options: ModelOptions,
    seed: int | None,
) -> Tensor:
    """Change the guider's final prediction. Some guiders skip or rescale a post-cfg function."""
    unconditional: Tensor | None = None

    def capture_unconditional(arguments: HookArguments) -> object:
        nonlocal unconditional
        unconditional = arguments["uncond_denoised"]
        return arguments["denoised"]

    hooks = [*model_options.get("sampler_post_cfg_function", ()), capture_unconditional]
    prediction: Tensor = executor(
        x, sigma, {**model_options, "sampler_post_cfg_function": hooks}, seed
    )
    for compute_change in model_options.get(KEY, ()):
        change = compute_change(prediction, sigma)
        prediction = prediction + change
        # CFG++ samplers keep this tensor and step away from it, which would amplify the change.
        if isinstance(unconditional, Tensor):
            unconditional.add_(change)
    return prediction


class _RunTracker:
    """Records what a sampler really does, which may differ from what its sigmas declare."""

    def __init__(self, run: GuidedRun, callback: SamplerCallback | None) -> None:
        self.skipped_call_count = 0
        self._run = run
        self._callback = callback
        self._call_sigmas: list[Tensor] = []
        self._last_prediction: Tensor | None = None
        self._reported_last_step = False

    def compute_change(self, prediction: Tensor, sigma: Tensor) -> Tensor:
        self._last_prediction = prediction
        if self._run.is_possible_crop(prediction):
            self.skipped_call_count += 1
        else:
            self._call_sigmas.append(sigma.flatten()[:1].float())
        return self._run.change(prediction, sigma)

    def report_step(self, step: int, prediction: Tensor, x: Tensor, step_count: int) -> None:
        self._reported_last_step = step >= step_count - 1
        if self._callback is not None:
            self._callback(step, prediction, x, step_count)

    def count_fidelity_steps(self) -> int:
        sigmas = self._call_sigmas
        return self._run.count_fidelity_steps(torch.cat(sigmas)) if sigmas else 0

    def has_stopped_early(self, result: Tensor, denoise_mask: Tensor | None) -> bool:
        """Return whether the sampler ended before its last step, and left noise in `result`.

        The step index alone is insufficient: dpm_fast and dpm_adaptive count their own steps.
        """
        if self._reported_last_step:
            return False
        if self._last_prediction is None or self._last_prediction.shape != result.shape:
            return True
        weights = torch.ones_like(result) if denoise_mask is None else denoise_mask
        noise_power = ((result - self._last_prediction).square() * weights).mean() / weights.mean()
        return bool(noise_power.sqrt() > 2 * _CLEAN_SIGMA)


def _strip_zero_padding(sigmas: list[float]) -> list[float]:
    """RES4LYF pads both ends with zeros, so that ComfyUI adds no noise and rescales nothing."""
    positive = [sigma for sigma in sigmas if sigma > 0]
    return [*positive, 0.0] if positive and sigmas[-1] == 0 else positive


def _ends_clean(sigmas: list[float]) -> bool:
    return sigmas[-1] <= _CLEAN_SIGMA


def _is_unsampling(sigmas: list[float]) -> bool:
    return sigmas[0] < (sigmas[-1] or sigmas[-2])


def _get_downscale_ratio(latent_format: LatentFormat) -> float:
    declared_ratio = getattr(latent_format, "spacial_downscale_ratio", 8)
    return _DOWNSCALE_RATIOS.get(type(latent_format).__name__, declared_ratio)


def _validate_latent_format(latent_format: LatentFormat) -> None:
    if isinstance(latent_format, MiniLatentFormat):
        raise TFDSRError(
            "TFDSR Mini's latent contains only added detail, so Guide has no image to act on. "
            "Use TFDSR Finish on the result, which has the same two sliders."
        )
    if "Audio" in (name := type(latent_format).__name__):
        raise TFDSRError(
            f"Guide works on image and video latents, not {name}. Bypass it for this model."
        )


def _format_status(
    guide: Guide,
    tracker: _RunTracker,
    step_count: int,
    missing_source_reason: str,
    *,
    applies_detail: bool,
) -> str:
    fidelity_steps = tracker.count_fidelity_steps()
    text = format_run_summary(
        step_count, {"fidelity": fidelity_steps, "detail": int(applies_detail)}
    )
    if guide.fidelity and missing_source_reason:
        text += f" fidelity has no source, since {missing_source_reason}. Connect source."
    elif tracker.skipped_call_count:
        text += (
            f" fidelity skipped {tracker.skipped_call_count} model calls on a latent smaller than "
            "the source, which may be a crop."
        )
    elif guide.fidelity and not fidelity_steps:
        text += " fidelity could not act, since no step before the last fell in the low stage."
    if guide.detail and not applies_detail:
        text += " detail is left to the sampler that removes the last of the noise."
    return text
