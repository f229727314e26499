"""A store of models, laid out as Ollama lays out its own."""

import hashlib
import json
import os
from pathlib import Path


def add(name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, or just MODEL/TAG. Each layer is a file or text. Returns their blobs."""
    store = Path(os.environ["OLLAMA_MODELS"])
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed, blobs = [], {}
    for kind, layer in layers.items():
        content = layer.read_bytes() if isinstance(layer, Path) else layer.encode()
        digest = hashlib.sha256(content).hexdigest()
        blobs[kind] = store / "blobs" / f"sha256-{digest}"
        blobs[kind].write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    manifest = store / "manifests" / (name if name.count("/") == 3 else f"registry.ollama.ai/library/{name}")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs | {"manifest": manifest}
