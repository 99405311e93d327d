"""Train through TFDSR Reference's sampler, on the decoded image. Run it again to resume.

    python -m scripts.training.finetune_reference TARGET TILE_DIRECTORY WEIGHTS OUTPUT.safetensors

apem     an APEM on the frozen U-Net, with the HLEM that --hlem gives
control  all U-Net weights, with the same steps and no patch
mini     all U-Net weights, mostly for two steps
"""

from __future__ import annotations

import argparse
import random
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from scripts.training.losses import compute_perceptual_loss
from scripts.training.optimization import Trainer, save_half_weights
from scripts.training.tile_dataset import iterate_batches, load_tiles
from scripts.training.train_mini import draw_timesteps
from tfdsr import APEM, HLEM, Enhancer, Schedule, save_apem
from tfdsr.diffusion.noise_schedule import get_timesteps
from tfdsr.diffusion.sampling import sample_euler
from tfdsr.diffusion.unet import UNet, load_unet
from tfdsr.reference.codec import decode_latent
from tfdsr.reference.denoiser import build_condition, denoise_latent, get_base_latent
from tfdsr.reference.model import REFERENCE

CROP_SIZES = (256, 192, 384, 256, 128, 512)
# The Analyzer's splits vary by image, so each batch draws its own.
PHASE_SPLITS = (0.1, 0.2, 0.2, 0.2, 0.3, 0.4)
LOW_SPLITS = (0.4, 0.5, 0.5, 0.6)
LEARNING_RATES = {"apem": 1e-2, "control": 1e-3, "mini": 1.35e-3}


def sample_images(
    unet: UNet, low_res: Tensor, timesteps: list[float], enhancer: Enhancer
) -> Tensor:
    condition = build_condition(low_res)
    base = get_base_latent(condition)
    noise = torch.randn_like(base)
    latent = sample_euler(
        unet,
        denoise_latent,
        base,
        noise,
        condition,
        timesteps,
        enhancer=enhancer,
        use_bf16=low_res.is_cuda,
    )
    return decode_latent(latent)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=list(LEARNING_RATES))
    for name in ("tile_directory", "weights", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--hlem", type=float, nargs=3, default=[0, 0, 0], metavar=("LOW", "HIGH", "CUTOFF")
    )
    parser.add_argument("--learning-rate", type=float, help="default: one for a large batch")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--batch-pixels", type=int, default=2**20)
    parser.add_argument("--crop-sizes", type=int, nargs="+", default=CROP_SIZES)
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    unet = load_unet(arguments.weights, arguments.device)
    module: nn.Module
    if arguments.target == "apem":
        low_gain, high_gain, cutoff = arguments.hlem
        module = APEM(unet.config.skip_layout).to(arguments.device)
        enhancer = Enhancer(hlem=HLEM(low_gain, high_gain, cutoff), apem=module)
    else:
        module = unet.requires_grad_()
        enhancer = Enhancer(strength=0)
    trainer = Trainer(
        module,
        arguments.output.with_suffix(".checkpoint"),
        learning_rate=arguments.learning_rate or LEARNING_RATES[arguments.target],
        warmup_steps=30,
        average_decay=0.99,
    )
    tiles = load_tiles(arguments.tile_directory, arguments.device)
    batches = iterate_batches(tiles, arguments.crop_sizes, arguments.batch_pixels)

    def compute_loss() -> Tensor:
        high_res, low_res = next(batches)
        timesteps = (
            draw_timesteps()
            if arguments.target == "mini"
            else get_timesteps(REFERENCE.scheduler, REFERENCE.step_count)
        )
        schedule = Schedule(random.choice(PHASE_SPLITS), random.choice(LOW_SPLITS))
        prediction = sample_images(unet, low_res, timesteps, replace(enhancer, schedule=schedule))
        return compute_perceptual_loss(prediction, high_res, low_res)

    def save_output() -> None:
        if isinstance(trainer.average, APEM):
            arguments.output.unlink(missing_ok=True)
            save_apem(trainer.average, arguments.output, {"steps_done": trainer.step_count})
        else:
            save_half_weights(trainer.average, arguments.output, trainer.step_count)

    trainer.run(compute_loss, arguments.seconds, save_output)


if __name__ == "__main__":
    main()
