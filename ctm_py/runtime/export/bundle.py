"""Bundles on disk: NAME.json beside NAME.ptx and NAME.cubin."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
from pathlib import Path

from cute_ir import Binary

from ...errors import BundleError
from ..cache.store import checksum, draft_of
from ..manifest import FORMAT, VERSION, Manifest
from .manifest_checks import MAX_MANIFEST_BYTES, checked_manifest, parse_json


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_name(name: str) -> str:
    """A kernel's name may be any text."""
    return "".join(c if c.isprintable() and c not in "/\\" else "_" for c in name)


def write(folder: Path, name: str, manifest: Manifest, contents: dict[str, bytes]) -> list[Path]:
    """Every file is complete before any is put in place, and the manifest goes last.

    There is a manifest only if there is something to launch, so that saving one text form spoils no bundle.
    """
    name = _file_name(name) if name == manifest.name else name
    files = {folder / f"{name}.{form}": content for form, content in contents.items()}
    if digests := {form: _digest(contents[form]) for form in ("ptx", "cubin") if form in contents}:
        data = {**manifest.to_json(), "sha256": digests}
        text = json.dumps({**data, "checksum": checksum(data)}, indent=1).encode() + b"\n"
        if len(text) > MAX_MANIFEST_BYTES:
            raise BundleError(f"the manifest of {name} exceeds the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        files[folder / f"{name}.json"] = text
    drafts = {path: draft_of(path) for path in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            if path.is_dir():
                raise IsADirectoryError(0, f"{path.name} is a folder")
            drafts[path].write_bytes(content)
        for path, draft in drafts.items():
            os.replace(draft, path)
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOENT) and os.path.isdir(folder):
            raise BundleError(f"cannot write {name!r} to {folder}: {error.strerror}. Pass another `name=`.") from None
        raise BundleError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    except ValueError as error:
        raise BundleError(f"cannot write {name!r} to {str(folder)!r}: {error}. Choose another name.") from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError, ValueError):
                draft.unlink()
    return list(files)


def _find_manifest(path: Path, name: str | None) -> Path:
    if not path.is_dir():
        return path
    if name is not None:
        exact = path / f"{name}.json"
        return exact if os.path.exists(exact) else path / f"{_file_name(name)}.json"
    candidates = sorted(path.glob("*.json"))
    found = [
        file for file in candidates if file.with_suffix(".ptx").exists() or file.with_suffix(".cubin").exists()
    ] or candidates
    if not found:
        raise BundleError(f"{path} holds no bundle. Make one with `cute-build KERNEL -o {path}`.")
    if len(found) > 1:
        raise BundleError(
            f"{path} holds several kernels. Pass `name=` one of {', '.join(file.stem for file in found)}."
        )
    return found[0]


def _read_file(path: Path, most_bytes: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most_bytes)
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None


def read(path: Path, name: str | None) -> tuple[Manifest, Binary]:
    file = _find_manifest(path, name)
    try:
        data = parse_json(_read_file(file, MAX_MANIFEST_BYTES + 1))
    except ValueError as error:
        raise BundleError(f"{file} is damaged: {error}. Build it again.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BundleError(f"{file} is not the manifest of a bundle")
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise BundleError(
            f"{file} has format version {data['version']}, and this cute-py reads up to {VERSION}. Upgrade it."
        )
    if data.get("checksum") != checksum(data):
        raise BundleError(f"{file} is damaged: its checksum does not match. Build it again.")
    try:
        manifest = checked_manifest(data)
    except ValueError as error:
        raise BundleError(f"{file} cannot be used: {error}. Build it again.") from None
    contents = {}
    for form, digest in data["sha256"].items():
        part = file.with_suffix(f".{form}")
        content = _read_file(part)
        contents[form] = content.replace(b"\r\n", b"\n") if form == "ptx" else content  # as git may check it out
        if _digest(contents[form]) != digest:
            raise BundleError(f"{part} is damaged, or comes from another build than {file.name}. Build it again.")
    ptx = contents.get("ptx", b"").decode(errors="replace")
    return manifest, Binary(
        ptx, contents.get("cubin"), manifest.resources, why_no_cubin="the bundle was saved without one."
    )
