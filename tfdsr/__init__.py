"""Timestep-adaptive frequency enhancement for diffusion U-Nets. See docs/library.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # Loaded on first use, so that the command line can answer before PyTorch is imported.
    def __getattr__(name):
        return getattr(import_module("._api", __name__), name)

    def __dir__():
        return __getattr__("__all__")
