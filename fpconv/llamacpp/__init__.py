"""A transformers model as llama.cpp loads it: its settings, its vocabulary and its tensors.

The other modules here need the `gguf` extra.
"""

from fpconv.core.errors import InputError


def beyond_us(where: object, cause: str) -> InputError:
    """Refuse a model that we cannot be sure to describe to llama.cpp."""
    return InputError(
        f"{where}: {cause}; write a bf16 file with llama.cpp's convert_hf_to_gguf.py, "
        "which fpconv can then cast"
    )
