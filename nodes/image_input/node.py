"""The TFDSR Picture node: loads a bundled sample, an image file or a directory of images."""

from __future__ import annotations

from pathlib import Path

import torch
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from PIL import Image
from torch import Tensor

from ...tfdsr import TFDSRError
from ...tfdsr.diffusion.model import SCALE
from ...tfdsr.image.ops import pil_to_tensor, tensor_to_pil
from ..common.conversion import to_channels_last
from ..common.prompt_queue import QueueItem, get_running_item
from ..common.schema import make_image_output, make_schema
from ..common.status import build_ui_output, get_current_node_id, log_status
from .directory_job import feeds_batch_consumer, find_job, get_or_create_job
from .files import (
    compute_fingerprint,
    list_input_names,
    load_frames,
    load_training_crops,
    make_filename_prefix,
    make_preview_reference,
    resolve_path,
    split_mask,
)
from .painted_mask import apply_edits, compute_region, is_editor_file

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples"
SAMPLE_PATTERNS = {
    "astronaut": "astronaut.png",
    "cat": "cat.png",
    "coffee": "coffee.png",
    "training set": "training_*.jpg",
}


class PictureNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return make_schema(
            node_id="TFDSRSamplePhoto",
            display_name="TFDSR Picture",
            category="upscale",
            search_aliases=["load image", "load folder", "batch", "sample photo"],
            description="Loads an image, a directory of images, or a bundled sample.",
            inputs=[
                io.Combo.Input(
                    "photo",
                    [*SAMPLE_PATTERNS, *list_input_names()],
                    upload=io.UploadType.image,
                    tooltip="A sample, an upload, or a subdirectory of ComfyUI's input. "
                    "The workflow runs once for each image of a directory.",
                ),
                # ComfyUI's mask editor writes only to a widget with this name.
                io.String.Input(
                    "image",
                    display_name="painted mask",
                    optional=True,
                    default="",
                    tooltip="The file that the mask editor saved. Clear it to remove the mask.",
                ),
            ],
            outputs=[
                make_image_output(
                    "small", "The image to upscale: an upload unchanged, or a sample downsampled."
                ),
                make_image_output("original", "The full-size image, for degradation and training."),
                io.Mask.Output(
                    display_name="mask", tooltip="The inverted alpha: 1 where transparent."
                ),
                make_image_output("truth", "The ground truth of small. None for an upload."),
                io.Mask.Output(
                    display_name="region",
                    tooltip="For Finish's region: 0 where you painted. None without a painted mask.",
                ),
                io.String.Output(
                    display_name="filename_prefix",
                    tooltip="For Save Image, so that a result has its source's name.",
                ),
            ],
        )

    @classmethod
    def validate_inputs(cls, photo: str | None = None) -> bool | str:
        """Replaces the combo check, which rejects new uploads and annotated names."""
        try:
            if photo is not None and photo not in SAMPLE_PATTERNS:
                resolve_path(photo)
        except TFDSRError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, photo: str | None = None, image: str | None = "") -> list[str]:
        """`photo` is None if it is connected, and may then be a directory."""
        if (photo is None or _is_directory(photo)) and (item := _get_per_file_item()):
            if job := find_job(item):
                job.interrupt_if_canceled()  # only this method is called before every other node
            return [item.prompt_id]
        names = [name for name in (photo, image) if name and name not in SAMPLE_PATTERNS]
        return [entry for name in names for entry in compute_fingerprint(resolve_path(name))]

    @classmethod
    def execute(cls, photo: str, image: str = "") -> io.NodeOutput:
        if photo in SAMPLE_PATTERNS:
            paths = sorted(SAMPLE_DIRECTORY.glob(SAMPLE_PATTERNS[photo]))
            originals = torch.cat([load_frames(path)[0] for path in paths])
            return cls._downsample_originals(originals, photo, edited_name=image)
        if not _is_directory(photo):
            return cls._load_file(photo, edited_name=image)
        if image:
            raise TFDSRError(
                f"A painted mask needs a single image, but photo is the directory {photo!r}. "
                "Clear the painted mask, or select a file."
            )
        if item := _get_per_file_item():
            return cls._load_next_file(item, photo)
        crops, errors = load_training_crops(photo)
        summary = f"A batch of {len(crops)} central crops, {crops.shape[-1]} px each."
        status = "\n".join([summary, *errors])
        log_status(status)
        return cls._downsample_originals(crops, photo, status=status)

    @classmethod
    def _load_file(cls, name: str, *, edited_name: str) -> io.NodeOutput:
        path = resolve_path(name)
        rgb, mask = load_frames(path)
        region = None
        if edited_name:
            mask = torch.zeros_like(mask) if is_editor_file(path) else mask
            rgb, region = apply_edits(edited_name, rgb, mask, path)
        elif is_editor_file(path):
            region = compute_region(1 - mask, torch.ones_like(mask))
            mask = torch.zeros_like(mask)
        ui_output = build_ui_output(cls, text=_describe_region(region))
        ui_output["images"] = [make_preview_reference(edited_name or name)]
        image = to_channels_last(rgb)
        prefix = make_filename_prefix(name)
        return io.NodeOutput(image, image, mask, None, region, prefix, ui=ui_output)

    @classmethod
    def _load_next_file(cls, item: QueueItem, directory_name: str) -> io.NodeOutput:
        job = get_or_create_job(item, str(get_current_node_id()), directory_name)
        pixels = job.load_next_file(item)
        if pixels is None:
            status = job.format_status(f"Done: {job.done_count} of {len(job.names)} files.")
            outputs: tuple[object, ...] = (ExecutionBlocker(None),) * len(cls.RETURN_TYPES)
            preview = {}
        else:
            name = job.names[job.index]
            status = job.format_status(f"File {job.index + 1} of {len(job.names)}: {name}.")
            rgb, mask = split_mask(pixels)
            image = to_channels_last(rgb)
            outputs = (image, image, mask, None, None, make_filename_prefix(name))
            preview = {"images": [make_preview_reference(name)]}
        log_status(status)
        ui_output = build_ui_output(cls, text=status) | preview
        ui_output["tfdsr_directory"] = [job.get_progress()]
        return io.NodeOutput(*outputs, ui=ui_output)

    @classmethod
    def _downsample_originals(
        cls, originals: Tensor, name: str, *, edited_name: str = "", status: str = ""
    ) -> io.NodeOutput:
        rgb, mask = split_mask(torch.cat(list(map(_downsample_image, originals))))
        region = None
        if edited_name:
            rgb, region = apply_edits(edited_name, rgb, mask, None)
            ui_output = build_ui_output(cls, text=_describe_region(region))
            ui_output["images"] = [make_preview_reference(edited_name)]
        else:
            ui_output = build_ui_output(cls, to_channels_last(rgb[:9]), status)
        low_res = to_channels_last(rgb)
        ground_truth = to_channels_last(originals)
        prefix = make_filename_prefix(name)
        return io.NodeOutput(
            low_res, ground_truth, mask, ground_truth, region, prefix, ui=ui_output
        )


def _is_directory(name: str) -> bool:
    return name not in SAMPLE_PATTERNS and resolve_path(name).is_dir()


def _get_per_file_item() -> QueueItem | None:
    """Return the running queue item if the executing node would load a directory file by file."""
    item = get_running_item()
    if item is None or feeds_batch_consumer(item, str(get_current_node_id())):
        return None
    return item


def _describe_region(region: Tensor | None) -> str:
    return (
        "" if region is None else f"The painted mask covers {1 - region.mean():.1%} of the image."
    )


def _downsample_image(pixels: Tensor) -> Tensor:
    image = tensor_to_pil(pixels)
    size = [side // SCALE for side in image.size]
    return pil_to_tensor(image.resize(size, Image.Resampling.BICUBIC))
