"""Finds the peers, and their versions. Two live outside this Python environment."""

import functools
import hashlib
import os
from importlib import metadata
from pathlib import Path

IK, OPENVINO = "ik_llama.cpp", "openvino-genai"
# The variable that names each one's folder, and what that folder is.
FOLDERS = {
    IK: ("IK_LLAMA_CPP_SOURCE", "its source, built in build/"),
    OPENVINO: ("OPENVINO_VENV", "a virtual environment that has it and optimum-intel"),
}


class MissingPeerError(RuntimeError):
    def __init__(self, package: str) -> None:
        remedy = 'pip install ".[bench]"'
        if package in FOLDERS:
            remedy = "set {} to {}".format(*FOLDERS[package])
        super().__init__(f"{package} was not found: {remedy} (see docs/performance.md).")


def find(package: str, pattern: str) -> Path:
    folder = os.environ.get(FOLDERS[package][0])
    if not folder or not (paths := sorted(Path(folder).absolute().glob(pattern))):
        raise MissingPeerError(package)
    return paths[0]


def ik_source() -> Path:
    return find(IK, "include").parent


def ik_libraries() -> list[Path]:
    return [find(IK, "build/src/libllama.*"), find(IK, "build/ggml/src/libggml.*")]


def openvino_python() -> Path:
    return find(OPENVINO, "bin/python")


@functools.cache
def version(package: str) -> str:
    if package == IK:  # It has no releases.
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in ik_libraries()))
        return f"build {digest.hexdigest()[:8]}"
    if package == OPENVINO:
        record = find(OPENVINO, "lib/*/site-packages/openvino_genai-*.dist-info")
        return metadata.Distribution.at(record).version
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise MissingPeerError(package) from None
