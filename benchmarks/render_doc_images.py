"""Render the images of the docs and the help pages: python -m benchmarks.render_doc_images"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.quality.evaluation import (
    HELP_IMAGE_DIRECTORY,
    add_heavy_noise,
    make_low_res,
    save_help_image,
)
from scripts.comfyui.in_process import InProcessComfyUI, start_comfyui
from scripts.training.datasets import load_center_squares
from tfdsr import HLEM, Enhancer, degrade, fix_color, load_apem, upscale
from tfdsr.degradation.presets import Severity
from tfdsr.diffusion.source_features import upsample_bicubic
from tfdsr.image.ops import resize_images, tensor_to_pil
from tfdsr.metrics.full_reference import compute_psnr_y
from tfdsr.mini.model import MINI


@dataclass
class HelpImageRenderer:
    """Writes the help images to `output_directory`. Images are (B, 3, S, S) in [0, 1].

    Attributes:
        ground_truth: The astronaut sample, at a side that is a multiple of 64.
        low_res: `ground_truth`, downsampled by 4.
    """

    comfyui: InProcessComfyUI
    ground_truth: Tensor
    low_res: Tensor
    output_directory: Path = HELP_IMAGE_DIRECTORY

    def render_mini(self) -> None:
        noisy = make_low_res(self.ground_truth, "noisy JPEG")
        images = {"plain resize": upsample_bicubic(self.low_res), "Mini": upscale(self.low_res)}
        images |= {"noisy JPEG": upsample_bicubic(noisy), "Mini on it": upscale(noisy)}
        self._save_faces("mini", images)

    def render_reference(self) -> None:
        images = {
            "plain resize": upsample_bicubic(self.low_res),
            "patch off": upscale(self.low_res, Enhancer(0), model="reference"),
            "patch on": upscale(self.low_res, model="reference"),
            "original": self.ground_truth,
        }
        self._save_faces("reference", images)

    def render_patch(self) -> None:
        settings = {
            "off": HLEM(0, 0),
            "the paper's": HLEM(),
            "high_gain -0.5": HLEM(0, -0.5),
            "high_gain 0.5": HLEM(0, 0.5),
        }
        images = {
            name: upscale(self.low_res, Enhancer(1, hlem), model="reference")
            for name, hlem in settings.items()
        }
        self._save_faces("patch", images)

    def render_apem(self) -> None:
        noisy = add_heavy_noise(self.low_res)
        result = upscale(noisy, Enhancer(1, MINI.hlem, apem=load_apem(MINI.apem_path)))
        self._save_faces(
            "apem", {"source": upsample_bicubic(noisy), "no APEM": upscale(noisy), "APEM": result}
        )

    def render_mask(self) -> None:
        face = _crop_face(self.low_res)
        coordinates = torch.linspace(-1, 1, face.shape[-1])
        radius = coordinates[:, None].hypot(coordinates)
        alpha = ((0.9 - radius) * 24).clamp(0, 1)[None, None]
        cutout = torch.where(alpha > 0, face, 0)
        rgb, upscaled_alpha = upscale(torch.cat([cutout, alpha], dim=1)).split(3, dim=1)
        cell_indices = torch.arange(rgb.shape[-1]) // 12
        checkerboard = 0.7 + 0.2 * ((cell_indices[:, None] + cell_indices) % 2)
        composite = checkerboard.lerp(rgb, upscaled_alpha)
        self._save_row("mask", {"no mask": upscale(cutout), "with mask": composite})

    def render_degrade(self) -> None:
        severities: tuple[Severity, ...] = ("light", "paper", "heavy")
        images = {
            str(name): upsample_bicubic(degrade(self.ground_truth, 1, 4, name))
            for name in severities
        }
        self._save_faces("degrade", images)

    def render_color_fix(self) -> None:
        drifted = upscale(self.low_res) * 0.8 + torch.tensor([0.15, 0.1, 0]).view(3, 1, 1)
        self._save_faces(
            "color_fix", {"drifted": drifted, "fixed": fix_color(drifted, self.low_res)}
        )

    def render_image_quality(self) -> None:
        images = {
            "resize": upsample_bicubic(self.low_res),
            "Mini": upscale(self.low_res),
            "shifted": self.ground_truth.roll((1, 1), (2, 3)),
        }
        labeled_images = {
            f"{name}: {float(compute_psnr_y(image, self.ground_truth)):.1f}": image
            for name, image in images.items()
        }
        self._save_faces("quality", labeled_images)

    def render_spectrum_report(self) -> None:
        outputs = self.comfyui(
            "TFDSRSpectrumReport",
            image=upscale(self.low_res).movedim(1, -1),
            source=self.low_res.movedim(1, -1),
            truth=self.ground_truth.movedim(1, -1),
            names="Mini",
        )
        self._save_contact_sheet("report", outputs[2])

    def render_samples(self, height: int = 160) -> None:
        images = {}
        for name in ("astronaut", "cat", "coffee"):
            image = self.comfyui("TFDSRSamplePhoto", photo=name)[1].movedim(-1, 1)
            images[name] = resize_images(image, (height, height * image.shape[3] // image.shape[2]))
        self._save_row("samples", images)

    def render_controller(self) -> None:
        self._save_plot("controller", self.comfyui("TFDSRTimestepController", blend=0.1)[1])

    def render_analyzer(self, images: Tensor) -> None:
        low_res = make_low_res(images, "clean").movedim(1, -1)
        model, sampler_inputs, vae = self.comfyui.load_reference_model(low_res)
        outputs = self.comfyui("TFDSRFrequencyAnalyzer", model=model, vae=vae, **sampler_inputs)
        self._save_plot("analyzer", outputs[2])

    def render_tuner(self) -> None:
        face = _crop_face(self.ground_truth)
        low_res = degrade(face, 0, 4, "light").movedim(1, -1)
        model, sampler_inputs, vae = self.comfyui.load_reference_model(low_res)
        reference = face.movedim(1, -1)
        outputs = self.comfyui(
            "TFDSRTuner", model=model, vae=vae, reference=reference, budget=5, **sampler_inputs
        )
        self._save_contact_sheet("tuner", outputs[3])

    def render_training(self, images: Tensor, steps: int = 60) -> None:
        noisy = add_heavy_noise(make_low_res(images, "clean"))
        sampler_inputs, vae = self.comfyui.make_mini_inputs(noisy.movedim(1, -1))
        outputs = self.comfyui.train_apem(
            model=self.comfyui("TFDSRMiniLoader"),
            latents=self.comfyui("VAEEncode", pixels=images.movedim(1, -1), vae=vae),
            conditioning=sampler_inputs["positive"],
            steps=steps,
        )
        self._save_plot("training", outputs[1])

    def render_all(
        self, analyzer_images: Tensor, training_images: Tensor, training_steps: int = 60
    ) -> None:
        self.render_mini()
        self.render_reference()
        self.render_patch()
        self.render_apem()
        self.render_mask()
        self.render_degrade()
        self.render_color_fix()
        self.render_image_quality()
        self.render_spectrum_report()
        self.render_samples()
        self.render_controller()
        self.render_analyzer(analyzer_images)
        self.render_tuner()
        self.render_training(training_images, training_steps)

    def _save_row(self, name: str, images: Mapping[str, Tensor]) -> None:
        save_help_image(name, images, output_directory=self.output_directory)

    def _save_faces(self, name: str, images: Mapping[str, Tensor]) -> None:
        self._save_row(name, {label: _crop_face(image) for label, image in images.items()})

    def _save_plot(self, name: str, plot: Tensor) -> None:
        image = tensor_to_pil(plot[0].movedim(-1, 0)).quantize(64)
        image.save(self.output_directory / f"{name}.png", optimize=True)

    def _save_contact_sheet(self, name: str, sheet: Tensor) -> None:
        image = tensor_to_pil(sheet[0].movedim(-1, 0))
        image.save(self.output_directory / f"{name}.jpg", quality=88)


def _crop_face(image: Tensor) -> Tensor:
    """Crop the astronaut's face, at any resolution."""
    cell = image.shape[-1] // 16
    return image[..., cell : 7 * cell, 4 * cell : 10 * cell]


def main() -> None:
    comfyui = start_comfyui()
    low_res, ground_truth, *_ = comfyui("TFDSRSamplePhoto")
    renderer = HelpImageRenderer(comfyui, ground_truth.movedim(-1, 1), low_res.movedim(-1, 1))
    renderer.render_all(load_center_squares("report", 192), load_center_squares("report", 128))


if __name__ == "__main__":
    main()
