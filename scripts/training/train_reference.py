"""Train TFDSR Reference with the denoising loss alone. Run it again to resume.

python -m scripts.training.train_reference TILE_DIRECTORY OUTPUT.safetensors
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from scripts.training.optimization import Trainer, save_half_weights
from scripts.training.tile_dataset import iterate_batches, load_tiles
from tfdsr.diffusion.model import LATENT_CHANNELS
from tfdsr.diffusion.noise_schedule import TIMESTEP_COUNT, get_training_sigmas
from tfdsr.diffusion.source_features import extract_contrast
from tfdsr.diffusion.unet import UNet, UNetConfig
from tfdsr.reference.codec import COEFFICIENT_STD, build_block_transform, encode_image
from tfdsr.reference.denoiser import (
    INPUT_CHANNELS,
    OUTPUT_CHANNELS,
    build_condition,
    denoise_latent,
    get_base_latent,
    get_channel_std,
)

LAST_TIMESTEP = TIMESTEP_COUNT - 1


class DenoisingLoss(nn.Module):
    """The EDM-weighted error of the predicted latent, times the pixel scale of each element."""

    sigmas: Tensor
    channel_std: Tensor
    channel_weights: Tensor

    def __init__(self, unet: UNet, device: torch.device) -> None:
        super().__init__()
        self.unet = unet
        self.sigmas = get_training_sigmas().to(device)
        self.channel_std = get_channel_std(device)
        pixel_std = torch.tensor(COEFFICIENT_STD, device=device)[:, None, None] * self.channel_std
        self.channel_weights = pixel_std / pixel_std.mean()

    def forward(self, latent: Tensor, condition: Tensor) -> Tensor:
        # About 4% of the samples are at the last timestep.
        timesteps = torch.rand(len(latent), device=latent.device) ** 1.25 * 1.05 * LAST_TIMESTEP
        timesteps = timesteps.clamp(max=LAST_TIMESTEP).long()
        sigma = self.sigmas[timesteps].view(-1, 1, 1, 1)
        # Sampling starts from the base latent, so the last timestep must not see the target.
        is_last_timestep = (timesteps == LAST_TIMESTEP).view(-1, 1, 1, 1)
        signal = torch.where(is_last_timestep, get_base_latent(condition), latent)

        def run_network(x: Tensor, features: Tensor) -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
                output: Tensor = self.unet(torch.cat([x, features], dim=1), timesteps.float())
            return output.float()

        noisy = signal + sigma * torch.randn_like(latent)
        error = denoise_latent(run_network, noisy, sigma, condition) - latent
        contrast = extract_contrast(condition)
        weights = (
            self.channel_weights * contrast * ((self.channel_std * contrast) ** -2 + sigma**-2)
        )
        # The square root keeps high-contrast crops from dominating a batch.
        return ((error.square() * weights).mean((1, 2, 3)) + 0.02).sqrt().mean()


def create_unet(widths: tuple[int, ...]) -> UNet:
    """A U-Net whose residual branches and output start at zero."""
    unet = UNet(UNetConfig(INPUT_CHANNELS, OUTPUT_CHANNELS, widths))
    for name, parameter in unet.named_parameters():
        if name.endswith("out_layers.3.weight") or name == "out.2.weight":
            nn.init.zeros_(parameter)
    return unet


def load_initial_weights(unet: UNet, path: Path) -> None:
    """Start from a v-prediction U-Net in Mini's latent, whose channels are pixels of a block.

    The first and the last convolution are rotated into the DCT basis.
    """
    weights = {name: weight.float() for name, weight in load_file(path).items()}
    transform = build_block_transform()
    latent_kernel = weights["input_blocks.0.0.weight"][:, :LATENT_CHANNELS]
    latent_kernel.copy_(torch.einsum("cp,ophw->ochw", transform, latent_kernel))
    for name in ("out.2.weight", "out.2.bias"):
        rotated = torch.einsum("cp,p...->c...", transform, weights[name])
        weights[name] = torch.cat([rotated, torch.zeros_like(rotated)])  # no skip logit offset
    unet.load_state_dict(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tile_directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 192])
    parser.add_argument("--seconds", type=float, default=720)
    parser.add_argument("--initial-weights", type=Path)
    parser.add_argument("--learning-rate", type=float, default=6e-3)
    parser.add_argument("--batch-pixels", type=int, default=96 * 256**2)
    parser.add_argument("--crop-sizes", type=int, nargs="+", default=[256])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--no-compile", action="store_true")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    unet = create_unet(tuple(arguments.widths))
    if arguments.initial_weights:
        load_initial_weights(unet, arguments.initial_weights)
    unet.to(arguments.device).to(memory_format=torch.channels_last)
    trainer = Trainer(
        unet,
        arguments.output.with_suffix(".checkpoint"),
        learning_rate=arguments.learning_rate,
        warmup_steps=100,
        average_decay=0.998,
    )
    tiles = load_tiles(arguments.tile_directory, arguments.device)
    batches = iterate_batches(tiles, arguments.crop_sizes, arguments.batch_pixels)
    loss = DenoisingLoss(unet, arguments.device)
    loss.compile(dynamic=False, disable=arguments.no_compile)

    def compute_loss() -> Tensor:
        high_res, low_res = next(batches)
        value: Tensor = loss(encode_image(high_res), build_condition(low_res))
        return value

    trainer.run(
        compute_loss,
        arguments.seconds,
        lambda: save_half_weights(trainer.average, arguments.output, trainer.step_count),
    )


if __name__ == "__main__":
    main()
