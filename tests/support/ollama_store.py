"""A store of models, laid out as Ollama lays out its own."""

import hashlib
import json
import os
from pathlib import Path


def _store():
    (store := Path(os.environ["OLLAMA_MODELS"]) / "blobs").mkdir(parents=True, exist_ok=True)
    return store.parent


def _blob(layer):
    content = layer.read_bytes() if isinstance(layer, Path) else layer.encode()
    (path := _store() / "blobs" / f"sha256-{hashlib.sha256(content).hexdigest()}").write_bytes(content)
    return path


def _digest(blob):
    return blob.name.replace("-", ":")


def _manifest(blobs):
    layers = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": _digest(blob),
            "size": blob.stat().st_size,
        }
        for kind, blob in blobs.items()
    ]
    return json.dumps({"schemaVersion": 2, "layers": layers})


def add(name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, or just MODEL/TAG. Each layer is a file or text. Returns their blobs."""
    blobs = {kind: _blob(layer) for kind, layer in layers.items()}
    manifest = (
        _store() / "manifests" / (name if name.count("/") == 3 else f"registry.ollama.ai/library/{name}")
    )
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(_manifest(blobs))
    return blobs | {"manifest": manifest}


def add_v2(name, **runners):
    """As Ollama 0.40 does: a link to a blob, which for several runners lists their manifests.

    Each runner has its layers, or None if it was not downloaded. Returns the blobs of each.
    """
    blobs = {
        runner: {kind: _blob(each) for kind, each in (layers or {}).items()}
        for runner, layers in runners.items()
    }
    entries = [
        {"runner": runner, "digest": _digest(_blob(_manifest(own))) if own else f"sha256:{'0' * 64}"}
        for runner, own in blobs.items()
    ]
    listing = json.dumps({"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": entries})
    target = _blob(listing if len(blobs) > 1 else _manifest(*blobs.values()))
    (link := _store() / "manifests-v2" / name).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
    return blobs
