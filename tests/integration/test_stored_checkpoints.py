"""A checkpoint that a release has saved gives the same outputs in every later one. Never regenerate these files."""

import pytest
from safetensors.torch import load_file
from store_checkpoint import CHECKPOINTS_DIRECTORY, compute_outputs, load_checkpoint

from support.helpers import assert_close

NAMES = ["default", "paper", "vectors", "turkic", "aligned", "aligned-extra-words", "aligned-paper"]


@pytest.mark.parametrize("name", [f"v1-{name}" for name in NAMES])
def test_a_stored_checkpoint_loads_all_weights_and_reproduces_its_outputs(name):
    directory = CHECKPOINTS_DIRECTORY / name
    _, loading_info = load_checkpoint(directory)
    assert not any(loading_info.values())
    assert_close(compute_outputs(directory), load_file(directory / "expected.safetensors"))


@pytest.mark.parametrize("name", ["v1-aligned", "v1-aligned-extra-words"])
def test_the_stored_aligned_outputs_cover_replaced_words(name):
    directory = CHECKPOINTS_DIRECTORY / name
    expected = load_file(directory / "expected.safetensors")
    model, _ = load_checkpoint(directory)
    assert not model.get_input_embeddings()(expected["input_ids"]).equal(expected["word_vectors"])
