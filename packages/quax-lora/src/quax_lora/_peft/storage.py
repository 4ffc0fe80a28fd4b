"""Reading and writing an adapter's two files, so that a save is all or nothing."""

import contextlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from .._base.types import T

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_ATTEMPTS = 100


class AdapterError(ValueError):
    """An adapter's files are damaged, unsupported, or not made for this model."""


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def read_pair(folder: Path, read: Callable[[Path, Path], T]) -> T:
    """Call `read(config, tensors)` on two files that were saved together.

    Another program may be saving meanwhile, so if any file changed, read again.
    """
    for _ in range(_ATTEMPTS):
        before = _versions(folder)
        try:
            result = read(*_locate(folder))
        except (FileNotFoundError, AdapterError):
            if _versions(folder) == before:
                raise
        else:
            if _versions(folder) == before:
                return result
    raise AdapterError(
        f"{folder} changed during each of {_ATTEMPTS} attempts to read it. Load it "
        "when the program that saves there has stopped."
    )


def _versions(folder: Path) -> dict[Path, tuple[int, ...]]:
    versions = {}
    for current in folder / CONFIG, folder / TENSORS:
        for path in current, _previous(current):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                s = path.stat()
                versions[path] = s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns
    return versions


def _locate(folder: Path) -> tuple[Path, Path]:
    """The config and tensors of the last adapter that was saved in full."""
    config, tensors = folder / CONFIG, folder / TENSORS
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder. Give the folder that holds {CONFIG}; for an "
            "adapter on Hugging Face, `huggingface_hub.snapshot_download` returns one."
        )
    if not config.exists() and _previous(config).exists():
        config = _previous(config)
        tensors = _previous(tensors) if _previous(tensors).exists() else tensors
    if not tensors.exists() and (pickled := folder / "adapter_model.bin").exists():
        raise AdapterError(
            f"{pickled} is a pickle, which can run any code when it is opened. If you "
            "trust it, load it with PEFT and call `save_pretrained(folder, "
            f"safe_serialization=True)`, which writes {TENSORS}."
        )
    for path in (config, tensors):
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist. An adapter is a folder with {CONFIG} and "
                f"{TENSORS}."
            )
    return config, tensors


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's arrays and its header's metadata."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return tensors, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise AdapterError(
            f"{path} cannot be read as safetensors ({error}). It may be truncated, or "
            "a Git LFS pointer: download or save it again."
        ) from error


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """A temporary file beside `path`, with its mode. Nothing is left afterwards."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        if path.exists():
            # Its owner must be able to write the draft.
            draft.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _finish(draft: Path, path: Path) -> None:
    """Put a draft on the disk, with the permissions of the file that it replaces."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)


def _write(
    path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> None:
    # safetensors writes an array's buffer as it lies, whatever its strides.
    contiguous = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(contiguous, path, {"format": "pt", **metadata})
    except safetensors.SafetensorError as error:
        if not (found := re.search(r"os error (\d+)", str(error))):
            raise
        code = int(found[1])
        raise OSError(code, os.strerror(code), str(path.parent)) from error
    path.chmod(mode)  # safetensors leaves the file readable by its owner alone.


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _draft(path) as draft:
        _write(draft, tensors, {})
        _finish(draft, path)
        os.replace(draft, path)


def write_adapter(
    folder: Path, text: str, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> None:
    """Replace the adapter in `folder`, leaving its other files alone.

    Two files cannot be replaced at once. The old config is moved aside first and the
    new one arrives last, so the folder never holds one's config with the other's
    tensors, and until then `_locate` finds the old pair.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config, weights = folder / CONFIG, folder / TENSORS
    _clean_up(config, weights)
    with _draft(config) as new_config, _draft(weights) as new_weights:
        new_config.write_bytes(text.encode())
        _finish(new_config, config)
        _write(new_weights, tensors, metadata)
        _finish(new_weights, weights)
        if config.exists() and config.read_bytes() == text.encode():
            os.replace(new_weights, weights)
            return
        try:
            for path in (config, weights):
                if path.exists():
                    os.replace(path, _previous(path))
            os.replace(new_weights, weights)
            os.replace(new_config, config)
        finally:
            # If this fails too, `_locate` and the next save still find the old pair.
            with contextlib.suppress(OSError):
                _clean_up(config, weights)


def _clean_up(config: Path, weights: Path) -> None:
    """Clear up after a save that finished, or undo one that did not."""
    finished = config.exists()
    for path in (weights, config):
        if finished:
            _previous(path).unlink(missing_ok=True)
        elif _previous(path).exists():
            os.replace(_previous(path), path)
