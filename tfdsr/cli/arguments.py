"""Define and parse the command-line options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from .formats import FORMAT_NAMES
from .settings import DEFAULT_MODEL


def build_parser() -> argparse.ArgumentParser:
    """An option whose default depends on the model is None until `resolve_options` runs."""
    parser = argparse.ArgumentParser(prog="tfdsr", description="TFDSR outside ComfyUI.")
    commands = parser.add_subparsers(required=True, dest="command")

    summary = "upscale images with a bundled model or a model file, then apply Finish"
    upscale = commands.add_parser("upscale", help=summary, description=summary)
    _add_file_arguments(upscale, "INPUT")
    _add_upscale_arguments(upscale)
    _add_bundled_model_arguments(upscale)
    _add_finish_arguments(upscale, default_fidelity="1 with a model file, otherwise 0")

    summary = "restore the source's colors and texture in images that another program upscaled"
    finish = commands.add_parser("finish", help=summary, description=summary)
    _add_file_arguments(finish, "UPSCALED")
    finish.add_argument(
        "--source",
        type=Path,
        required=True,
        help="the image before upscaling, or a directory tree of them, paired by name",
    )
    _add_finish_arguments(finish, default_fidelity="1")
    return parser


def _add_file_arguments(parser: argparse.ArgumentParser, input_name: str) -> None:
    parser.add_argument(
        "input", type=Path, metavar=input_name, help="an image file, or a directory tree of images"
    )
    parser.add_argument(
        "-o", "--output", required=True, help="an image file, or a directory (end a new one with /)"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=FORMAT_NAMES,
        help="the format of the files in an output directory (default png)",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip images whose result was made from the same files with the same options",
    )
    parser.add_argument(
        "--keep-private-metadata",
        action="store_true",
        help="also copy GPS and location fields, serial numbers, MakerNote and vendor metadata",
    )


def _add_upscale_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        type=_parse_model,
        default=DEFAULT_MODEL,
        metavar="NAME|FILE",
        help="mini, reference, or a .safetensors or .pth model that spandrel loads "
        f"(default {DEFAULT_MODEL})",
    )
    size_group = parser.add_mutually_exclusive_group()
    size_group.add_argument(
        "--scale",
        type=_make_range_parser(1, 16),
        help="the scale factor, 1 to 16 (default: the model's own; 4 for a bundled model)",
    )
    size_group.add_argument(
        "--size",
        type=_make_number_parser(int, lambda size: size >= 1, "a positive integer"),
        metavar="PIXELS",
        help="the length of the result's longer side",
    )
    parser.add_argument_group("with a model file").add_argument(
        "--tile",
        type=_make_number_parser(int, lambda side: side >= 32, "an integer >= 32"),
        metavar="PIXELS",
        help="the maximum side of an input tile; a smaller one uses less memory (default 256)",
    )


def _add_bundled_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with a bundled model")
    group.add_argument(
        "--strength",
        type=_make_number_parser(float, math.isfinite, "a finite number"),
        help="the strength of TFDSR; 0 disables it (default 1)",
    )
    group.add_argument(
        "--seed",
        type=_make_number_parser(int, lambda seed: 0 <= seed < 2**64, "an integer in [0, 2**64)"),
        help="the noise seed (default 0)",
    )
    group.add_argument(
        "--apem",
        nargs="?",
        type=Path,
        const=True,
        metavar="FILE",
        help="add an APEM; without FILE, the model's own (Mini's is for very noisy images)",
    )


def _add_finish_arguments(parser: argparse.ArgumentParser, default_fidelity: str) -> None:
    group = parser.add_argument_group("Finish")
    group.add_argument(
        "--fidelity",
        type=_make_range_parser(0, 1),
        help=f"0 to 1: restores the source's colors and texture (default {default_fidelity})",
    )
    group.add_argument(
        "--detail",
        type=_make_range_parser(-1, 1),
        default=0.0,
        help="-1 to 1: removes or doubles the generated detail (default 0)",
    )
    group.add_argument(
        "--grain",
        type=_make_range_parser(0, 1),
        default=0.0,
        help="0 to 1: restores the source's grain (default 0)",
    )
    group.add_argument(
        "--source-quality",
        choices=("auto", "clean", "damaged"),
        default="auto",
        help="a damaged source restores only colors and shapes (default auto: detected per image)",
    )


def _parse_model(text: str) -> str | Path:
    """Return a file's path, or a bundled model's name, which has no suffix and no directory."""
    path = Path(text)
    return text if text == path.stem else path


def _make_range_parser(minimum: float, maximum: float) -> Callable[[str], float]:
    expected = f"a number in [{minimum}, {maximum}]"
    return _make_number_parser(float, lambda value: minimum <= value <= maximum, expected)


def _make_number_parser(
    convert: Callable[[str], float], is_valid: Callable[[float], bool], expected: str
) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse_number
