"""What /v1/models says of a model that has never been loaded."""

from types import SimpleNamespace

import pytest

from onebit.config import profiles
from onebit.config.layers import Layer, derived
from onebit.engines.llama.gather import plan_model
from onebit.gateway.model_cards import model_list
from onebit.runtime.supervisor import ModelState
from onebit.scheduler.request import Caller
from tests.support import headers


@pytest.mark.parametrize(
    ("encoders", "modalities"),
    [(None, ["text"]), (["vision"], ["text", "image"]), (["vision", "audio"], ["text", "image", "audio"])],
)
def test_a_client_can_read_whether_images_are_taken(tiny, tmp_path, encoders, modalities):
    values = {"model": str(tiny), "device": "cpu"}
    if encoders:
        keys = {f"has_{name}_encoder": True for name in encoders}
        values["mmproj"] = str(headers.write(tmp_path / "mmproj.gguf", "clip", keys))
    plan = plan_model(profiles.stack(None, Layer(derived("test"), values)), strict=False)
    member = SimpleNamespace(plan=plan, resident=False, supervisor=SimpleNamespace(state=ModelState.UNLOADED))
    listed = model_list(SimpleNamespace(models={plan.name: member}), Caller())
    assert listed["data"][0]["architecture"]["input_modalities"] == modalities
    assert ("multimodal" in listed["models"][0]["capabilities"]) == bool(encoders)
