"""Models on the Hugging Face hub."""

import os
import re
from pathlib import Path

from gemmexp.spec.errors import InputError, cause_of


def is_hub_name(text: str) -> bool:
    """NAME or OWNER/NAME, unless that is a file or folder here."""
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII) and not text.lower().endswith(".json")
    return bool(is_name) and not os.path.lexists(text)


def download_config(name: str, beside: str) -> Path:
    """The config.json in the hub's cache, with the file `beside` if there is one. The hub is asked only once."""
    missing = f"model.path: there is no file or folder {name!r}"
    try:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise InputError(f"{missing}; to read a model from the hub, pip install 'gemmexp[models]'") from None
    try:
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
        config = Path(hf_hub_download(name, "config.json"))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise InputError(f"{missing}, and the hub gave no config.json for it: {cause_of(error)}") from None
    download(name, beside, config.parent.name)
    return config


def download(name: str, file: str, revision: str) -> None:
    """Into the revision's folder in the hub's cache, unless the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, file, revision=revision)
    except errors.EntryNotFoundError:
        return
    except (OSError, ValueError) as error:
        raise InputError(f"the hub gave no {file} for {name}: {cause_of(error)}") from None
