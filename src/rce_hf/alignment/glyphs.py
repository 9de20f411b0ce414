"""The `char-e` preset: a letter's vector is a linear function of an image model's features for its glyph."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rce_hf.loading import load_model
from rce_hf.model.rce_alphabet import PAD, Alphabet
from rce_hf.utils.extras import require_extra

# ASCII, Latin, phonetic letters, Greek and Cyrillic.
_CODE_POINT_RANGES = (
    range(0x21, 0x7F),
    range(0xA1, 0x180),
    range(0x250, 0x2B0),
    range(0x3B1, 0x3CA),
    range(0x430, 0x460),
)
# [BEG], one symbol and [END].
_SINGLE_SYMBOL_LENGTH = 3
_FONT_NAME = "DejaVu Sans"
_FONT_SIZE_FRACTION = 0.75
_BLACK = 0
_WHITE = 255
_RGB_CHANNEL_COUNT = 3
_BATCH_SIZE = 16


class GlyphProjection(nn.Module):
    """Computes the embedding rows of the symbols that have a glyph. Other rows, such as modifiers', stay trainable.

    Args:
        alphabet: Maps characters to symbol ids.
        size: The size of a symbol's vector.
        image_model: The directory or Hub repository of a vision transformer.
    """

    symbols: Tensor  # (glyphs,): symbol ids
    features: Tensor  # (glyphs, image model's hidden size)

    def __init__(self, alphabet: Alphabet, size: int, image_model: str) -> None:
        super().__init__()
        characters = [chr(code_point) for code_points in _CODE_POINT_RANGES for code_point in code_points]
        # Capitals and accented letters have no symbol of their own: they are a modifier and a base letter.
        characters_by_symbol = {
            int(char_ids[1]): character
            for character, char_ids in zip(characters, alphabet.spell(characters), strict=True)
            if char_ids[_SINGLE_SYMBOL_LENGTH] == PAD
        }
        features = _embed_glyphs(characters_by_symbol.values(), image_model)
        self.register_buffer("symbols", torch.tensor(list(characters_by_symbol)))
        self.register_buffer("features", nn.functional.normalize(features - features.mean(0)))
        self.dense = nn.Linear(features.shape[1], size)
        nn.init.normal_(self.dense.weight, std=size**-0.5)

    def forward(self, table: Tensor) -> Tensor:
        """Insert the glyphs' vectors into a symbol embedding.

        Args:
            table: The embedding's weight, of shape (alphabet size, size).

        Returns:
            A copy of `table` in which the rows of `symbols` are replaced.
        """
        return table.index_copy(0, self.symbols, self.dense(self.features).type_as(table))


@torch.no_grad()
def _embed_glyphs(characters: Iterable[str], image_model: str) -> Tensor:
    """Return the `[CLS]` state of a vision transformer for each character, rendered black on white."""
    require_extra("glyphs", "--preset char-e")
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    model = load_model(image_model)
    image_size = model.config.image_size
    # matplotlib ships this font, so the glyphs are the same on every machine.
    font = ImageFont.truetype(font_manager.findfont(_FONT_NAME), int(image_size * _FONT_SIZE_FRACTION))
    center = (image_size / 2, image_size / 2)
    images = []
    for character in characters:
        image = Image.new("L", (image_size, image_size), _WHITE)
        ImageDraw.Draw(image).text(center, character, _BLACK, font, anchor="mm")
        images.append(torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image_size, image_size))
    # Scale to the range from -1 to 1.
    grayscale_values = torch.stack(images) / (_WHITE / 2) - 1
    pixel_values = grayscale_values[:, None].expand(-1, _RGB_CHANNEL_COUNT, -1, -1)
    return torch.cat([model(batch).last_hidden_state[:, 0] for batch in pixel_values.split(_BATCH_SIZE)])
