"""The files of a checkpoint in Hugging Face's format."""

import json
from pathlib import Path

import numpy as np


def checkpoint_folder(name):
    """A folder, or a name on the hub."""
    if Path(name).is_dir():
        return Path(name)
    if str(name).count("/") > 1 or str(name).startswith(("/", ".")):
        raise FileNotFoundError(f"there is no folder {name}, and a name on the hub is like Qwen/Qwen3-0.6B")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def read_file(file, parse):
    """The readers raise classes of their own, and do not name the file."""
    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint has no file {file.name}")
    try:
        return parse(str(file))
    except Exception as error:
        raise ValueError(f"{file.name} cannot be read: {error}") from error


def read_json(file):
    return read_file(file, lambda path: json.loads(Path(path).read_bytes()))


def read_weights(folder):
    from safetensors.numpy import load_file

    index = folder / "model.safetensors.index.json"
    files = set(read_json(index)["weight_map"].values()) if index.exists() else ["model.safetensors"]
    return {name: weight for file in files for name, weight in read_file(folder / file, load_file).items()}


def stop_tokens(folder):
    files = [file for name in ("config", "generation_config") if (file := folder / f"{name}.json").exists()]
    listed = (np.ravel(read_json(file).get("eos_token_id")).tolist() for file in files)
    return {token for tokens in listed for token in tokens} - {None}
