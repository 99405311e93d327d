"""List, resolve and write APEM files in ComfyUI's models/tfdsr directory."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

import folder_paths

from ...tfdsr import APEM, SkipLayout, TFDSRError, save_apem
from ...tfdsr.fit.training import Training
from ...tfdsr.upscaling import BUNDLED_MODELS

MODEL_DIRECTORY_NAME = "tfdsr"
BUNDLED_APEM_PATHS = {
    f"{model.name} (bundled)": model.apem_path for model in BUNDLED_MODELS.values()
}
SUFFIX = ".safetensors"
_SAFE_PART = re.compile(r"\w[\w .,()+-]{0,99}(?<![ .])")
_saved_paths: defaultdict[str, set[Path]] = defaultdict(set)
_deleted_counts: Counter[str] = Counter()


def register_model_directory() -> None:
    folder_paths.add_model_folder_path(
        MODEL_DIRECTORY_NAME, str(Path(folder_paths.models_dir) / MODEL_DIRECTORY_NAME)
    )


def list_apem_names() -> list[str]:
    names = folder_paths.get_filename_list(MODEL_DIRECTORY_NAME)
    return [*BUNDLED_APEM_PATHS, *(name for name in names if name.lower().endswith(SUFFIX))]


def resolve_apem_path(name: str) -> Path:
    """Accepts only listed names, so the path cannot escape the model directory."""
    if name in BUNDLED_APEM_PATHS:
        return BUNDLED_APEM_PATHS[name]
    if name not in list_apem_names():
        raise TFDSRError(
            f"apem_name {name!r} is not in models/{MODEL_DIRECTORY_NAME}. Copy it there, then press R."
        )
    return Path(folder_paths.get_full_path_or_raise(MODEL_DIRECTORY_NAME, name))


def count_deleted_checkpoints(name: str) -> int:
    """Count the deleted files that were saved as `name`. A change invalidates a cached run."""
    deleted_paths = {path for path in _saved_paths[name] if not path.exists()}
    _saved_paths[name] -= deleted_paths
    _deleted_counts[name] += len(deleted_paths)
    return _deleted_counts[name]


class CheckpointWriter:
    """Writes one training run's checkpoints. Each replaces only that run's previous one."""

    def __init__(self, name: str, layout: SkipLayout) -> None:
        parts = re.split(r"[/\\]", name.removesuffix(SUFFIX))
        if not all(map(_is_safe_path_part, parts)):
            raise TFDSRError(
                f"file_name {name!r} is not a name inside models/{MODEL_DIRECTORY_NAME}. Use "
                "letters, digits, spaces, dashes and underscores, with / for a subdirectory."
            )
        self._name = name
        self._root = Path(folder_paths.get_folder_paths(MODEL_DIRECTORY_NAME)[0])
        self._base_path = self._root.joinpath(*parts)
        self._latest_path: Path | None = None
        self._failure_reason = ""
        # Fail before training: write a file of the final size, with the longest possible name.
        try:
            self._run_number = _find_next_run_number(self._base_path)
            self._write_file(APEM(layout), {}, "_step100000").unlink()
        except OSError as error:
            raise TFDSRError(
                f"file_name {name!r} cannot be written in models/{MODEL_DIRECTORY_NAME} "
                f"({error.strerror}). Free some space, make the directory writable or use a "
                "shorter name."
            ) from None

    def save_checkpoint(self, training: Training) -> None:
        """Write a checkpoint. An OSError is recorded for `format_status`, and training goes on."""
        is_finished = training.after is not None
        step_suffix = "" if is_finished else f"_step{len(training.losses)}"
        try:
            path = self._write_file(training.apem, training.record(), step_suffix)
        except OSError as error:
            self._failure_reason = str(error.strerror)
            return
        if self._latest_path is not None and self._latest_path != path:
            self._latest_path.unlink(missing_ok=True)
        self._latest_path = path
        self._failure_reason = ""
        if is_finished:
            _saved_paths[self._name].add(path)

    @property
    def saved_name(self) -> str | None:
        """The name that TFDSR Load APEM lists, or None unless the last save succeeded."""
        if self._latest_path is None or self._failure_reason:
            return None
        return str(self._latest_path.relative_to(self._root))

    def format_status(self) -> str:
        if self.saved_name:
            return f"Saved as {self.saved_name} in models/{MODEL_DIRECTORY_NAME}."
        note = f" An earlier state is in {self._latest_path.name}." if self._latest_path else ""
        return (
            f"NOT SAVED ({self._failure_reason}): the weights are only on this node's output.{note}"
        )

    def _write_file(self, apem: APEM, metadata: dict[str, object], step_suffix: str) -> Path:
        while True:
            name = f"{self._base_path.name}_{self._run_number:05}{step_suffix}{SUFFIX}"
            path = self._base_path.with_name(name)
            if not path.exists():
                break
            if path == self._latest_path:  # this step is already saved
                return path
            self._run_number += 1  # another process wrote this name during the run
        save_apem(apem, path, metadata)
        return path


def _find_next_run_number(base_path: Path) -> int:
    """One more than the highest number of any run, finished or not, saved under `base_path`."""
    pattern = re.compile(
        rf"{re.escape(base_path.name)}_(\d{{5,}})(_step\d+)?{re.escape(SUFFIX)}", re.IGNORECASE
    )
    matches = (pattern.fullmatch(path.name) for path in base_path.parent.glob("*"))
    return 1 + max((int(match[1]) for match in matches if match), default=0)


def _is_safe_path_part(part: str) -> bool:
    # Many scripts use combining marks and zero-width joiners, which `\w` does not match.
    letters = "".join(
        "a"
        if unicodedata.category(character)[0] == "M" or character in "\u200c\u200d"
        else character
        for character in part
    )
    return bool(_SAFE_PART.fullmatch(letters))
