"""Exports a checkpoint to ONNX, for any batch size and length."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rce_hf.data.files import has_compression_suffix
from rce_hf.loading import get_saved_auto_class, load_config, load_model
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_alphabet import SPECIAL_TOKENS
from rce_hf.model.rce_layers import gather_rows
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.utils.errors import InputError
from rce_hf.utils.extras import require_extra
from rce_hf.utils.output import check_replaceable, write_atomically
from rce_hf.utils.process_state import preserve_random_state

_INPUT_NAMES = ("input_ids", "char_ids", "attention_mask", "token_type_ids")
_TRACING_TEXTS = ["A short text.", "And a somewhat longer one, with more words."]
_VALIDATION_TEXTS = ["Ein Wort", "Þrjár setningar af annarri lengd, og 한국어 líka, til að prófa útkomuna.", "x"]
_TOLERANCE = 1e-3
# These heads score a dictionary, so only the encoder is exported.
_ENCODER_ONLY_CLASSES = ("AutoModelForPreTraining", "AutoModelForMaskedLM")


class _PrecomputedEmbedding(nn.Module):
    """An embedding that looks up precomputed vectors for dictionary words, since exported weights are constant."""

    def __init__(self, model: RCEPreTrainedModel) -> None:
        super().__init__()
        self.embedding = model.embedding
        spellings = model.dictionary.char_ids.clone()
        spellings[: len(SPECIAL_TOKENS)] = torch.from_numpy(self.embedding.alphabet.spell_special_tokens())
        self.dictionary_char_ids = nn.Buffer(spellings)
        self.dictionary_vectors = nn.Buffer(self.embedding(spellings).detach())

    def forward(self, input_ids: Tensor, char_ids: Tensor) -> Tensor:
        rows = self.embedding.resolve_spellings(input_ids, char_ids).flatten(0, -2)
        word_ids = input_ids.flatten().clamp(max=len(self.dictionary_vectors) - 1)
        # As in the model, the spelling determines the vector: an id may belong to another word.
        is_unknown = (gather_rows(self.dictionary_char_ids, word_ids) != rows).any(1)
        # The first word is always computed, because the character encoder needs at least one.
        is_first = torch.arange(rows.shape[0]) == 0
        computed_indices = (is_unknown | is_first).nonzero()[:, 0]
        torch._check(computed_indices.shape[0] >= 1)
        vectors = gather_rows(self.dictionary_vectors, word_ids)
        vectors = vectors.index_put((computed_indices,), self.embedding(gather_rows(rows, computed_indices)))
        return vectors.view(*input_ids.shape, -1)


class _ExportWrapper(nn.Module):
    """Gives a model the positional inputs and the tuple output that the exporter needs."""

    def __init__(self, model: RCEPreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.embedding = None if model.config.backbone is None else _PrecomputedEmbedding(model)

    def forward(
        self, input_ids: Tensor, char_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
    ) -> tuple[Tensor, ...]:
        vectors = None if self.embedding is None else self.embedding(input_ids, char_ids)
        return self.model(input_ids, attention_mask, token_type_ids, char_ids, inputs_embeds=vectors).to_tuple()


@preserve_random_state()
def export_onnx(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Export a model, with its task head if it has one. The file is written only if its outputs match PyTorch's.

    Args:
        checkpoint: The directory or Hub repository of a model that is not aligned.
        output: The path of the ONNX file.
        overwrite: Whether to replace an existing file.
    """
    output = Path(output)
    require_extra("onnx", "Exporting to ONNX")
    if has_compression_suffix(output):
        raise InputError(f"{output.name} names a compressed file, which ONNX runtimes cannot load. Use .onnx.")
    check_replaceable(output, overwrite)
    config = load_config(checkpoint)
    if config.alignment:
        raise InputError(
            f"{checkpoint} is an aligned model. Its tensor shapes depend on the text, so it cannot be exported to ONNX."
        )
    auto_class = get_saved_auto_class(config)
    model = load_model(checkpoint, "AutoModel" if auto_class in _ENCODER_ONLY_CLASSES else auto_class)
    tokenizer = RCETokenizer(width=config.width, hangul=config.hangul)
    is_multiple_choice = auto_class == "AutoModelForMultipleChoice"
    axis_names = ["batch", "choices", "positions"] if is_multiple_choice else ["batch", "positions"]
    tracing_inputs = _encode_texts(tokenizer, _TRACING_TEXTS, is_multiple_choice)
    validation_inputs = _encode_texts(tokenizer, _VALIDATION_TEXTS, is_multiple_choice)
    with torch.no_grad():
        expected = model(**validation_inputs)
    with write_atomically(output) as temporary_path:
        # onnx selects the serialization format by the suffix, and runtimes load only that of .onnx.
        onnx_path = temporary_path.with_suffix(".onnx")
        _write_onnx_file(model, tracing_inputs, list(expected), axis_names, onnx_path)
        _check_outputs(onnx_path, validation_inputs, expected)
        onnx_path.replace(temporary_path)


def _encode_texts(tokenizer: RCETokenizer, texts: list[str], is_multiple_choice: bool) -> dict[str, Tensor]:
    batch = tokenizer(texts, texts, padding=True, return_tensors="pt")
    if is_multiple_choice:
        # The texts are the choices. The batch size differs from their number, so that the axes are distinguishable.
        return {name: torch.stack([batch[name]] * (len(texts) + 1)) for name in _INPUT_NAMES}
    return {name: batch[name] for name in _INPUT_NAMES}


def _write_onnx_file(
    model: RCEPreTrainedModel, inputs: dict[str, Tensor], output_names: list[str], axis_names: list[str], path: Path
) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = torch.onnx.export(
        _ExportWrapper(model).eval(),
        tuple(inputs.values()),
        input_names=_INPUT_NAMES,
        output_names=output_names,
        dynamic_shapes=[dict(enumerate(axis_names))] * len(_INPUT_NAMES),
        verbose=False,
    )
    assert program is not None
    # Each node's metadata has a stack trace with absolute paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=False)


def _check_outputs(path: Path, inputs: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    import onnxruntime

    outputs = onnxruntime.InferenceSession(path).run(None, {name: value.numpy() for name, value in inputs.items()})
    is_token = inputs["attention_mask"].numpy() == 1
    for (name, expected_output), output in zip(expected.items(), outputs, strict=True):
        # The values at padding positions are arbitrary.
        selection = is_token if output.shape[: is_token.ndim] == is_token.shape else ...
        if not np.allclose(output[selection], expected_output.numpy()[selection], rtol=_TOLERANCE, atol=_TOLERANCE):
            raise InputError(f"The exported {name} differs from PyTorch's, so nothing was written.")
