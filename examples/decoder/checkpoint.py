"""The files of a checkpoint in Hugging Face's format."""

import json
from pathlib import Path

import numpy as np


def checkpoint_folder(name):
    """A folder, or a name on the hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def read_json(file):
    return json.loads(file.read_text(encoding="utf-8"))


def read_weights(folder):
    from safetensors.numpy import load_file

    index = folder / "model.safetensors.index.json"
    files = set(read_json(index)["weight_map"].values()) if index.exists() else ["model.safetensors"]
    return {name: weight for file in files for name, weight in load_file(folder / file).items()}


def stop_tokens(folder):
    files = [file for name in ("config", "generation_config") if (file := folder / f"{name}.json").exists()]
    listed = (np.ravel(read_json(file).get("eos_token_id")).tolist() for file in files)
    return {token for tokens in listed for token in tokens} - {None}
