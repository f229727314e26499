"""Headers of a model and a draft that Lucebox would load."""

from tests.support import headers


def target(folder, architecture="qwen35"):
    return headers.model(folder / "target.gguf", architecture)


def draft(folder, architecture="qwen35-dflash-draft", dflash2=True):
    selector = [("dflash.selector.hproj.weight", (64, 64), headers.F16)] if dflash2 else []
    return headers.model(folder / "draft.gguf", architecture, gib=0.001, layers=2, tensors=selector)
