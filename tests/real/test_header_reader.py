"""The GGUF reader, against the `gguf` package on a real model."""

import gguf

from onebit.models.gguf import read_header


def test_the_reader_agrees_with_the_gguf_package(embedding_model):
    ours, theirs = read_header(embedding_model), gguf.GGUFReader(embedding_model)
    assert set(ours.tensors) == {(each.name, each.tensor_type.name, each.n_bytes) for each in theirs.tensors}
    scalars = {
        name: f.contents() for name, f in theirs.fields.items() if len(f.types) == 1 and name[:5] != "GGUF."
    }
    assert {name: ours.metadata[name] for name in scalars} == scalars
    assert ours.metadata["vocabulary.size"] == len(theirs.fields["tokenizer.ggml.tokens"].data)
