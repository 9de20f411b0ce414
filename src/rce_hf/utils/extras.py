"""Checks for the optional dependencies that setup.cfg groups into extras."""

import importlib.util

from rce_hf.utils.errors import InputError

# For each extra, the distributions that it installs and their top-level modules.
_MODULES_BY_EXTRA = {
    "bin": {"gensim": "gensim"},
    "glyphs": {"pillow": "PIL", "matplotlib": "matplotlib"},
    "onnx": {"onnx": "onnx", "onnxruntime": "onnxruntime", "onnxscript": "onnxscript"},
    "plot": {"matplotlib": "matplotlib"},
    "xlsx": {"openpyxl": "openpyxl"},
}


def require_extra(extra: str, feature: str) -> None:
    """Raise an `InputError` with an install command unless the packages of an extra are installed.

    Args:
        extra: The name of the extra in setup.cfg.
        feature: The feature that needs the extra, as the subject of the error message.
    """
    modules_by_distribution = _MODULES_BY_EXTRA[extra]
    if not all(map(importlib.util.find_spec, modules_by_distribution.values())):
        raise InputError(f"{feature} needs the {extra!r} extra: pip install {' '.join(modules_by_distribution)}")
