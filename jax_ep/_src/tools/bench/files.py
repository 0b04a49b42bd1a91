"""Writes a file so that a full disk or a killed process cannot cost the user its old content."""

import os
import pathlib
import shutil

from jax_ep._src.common.errors import StateError


def is_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def replace(path: str | pathlib.Path, content: bytes) -> None:
    target = pathlib.Path(path).resolve()
    draft = target.with_name(f".jax-ep-{os.getpid()}")
    try:
        if not (target.is_file() and os.access(target.parent, os.W_OK)):
            # There is nothing to lose in a new file or a pipe, and no way to rename in a folder
            # that is read-only.
            pathlib.Path(path).write_bytes(content)
            return
        try:
            draft.write_bytes(content)
            shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StateError(f"{path} could not be written: {error.strerror}") from None
