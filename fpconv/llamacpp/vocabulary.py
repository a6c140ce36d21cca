"""Describing a model's tokenizer to llama.cpp, if one of llama.cpp's own does just what it does.

A GGUF file holds tokens and merges, but only the name of the rules that split text before merging.
The name is chosen from the rules in tokenizer.json, so a model with new tokens still has one.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from fpconv.core.errors import InputError, first_line
from fpconv.llamacpp import beyond_us
from fpconv.storage.jsonfile import CONFIG, MAX_BYTES, read_json_object

Json = Mapping[str, Any]

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# Where special tokens are named or numbered. The first to do so counts.
_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "generation_config.json", CONFIG)
# All that may go into the file.
FILES = (TOKENIZER, *_SETTINGS, _TEMPLATE, _MORE_TEMPLATES)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names (`src/llama-vocab.cpp`), by the patterns that split the text in turn, and by
# whether a word that is a token already is taken whole, whatever the merges say.
PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "▁"
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class _UnlikeError(Exception):
    """No tokenizer of llama.cpp is known to match. Its text names the part that does not."""


def describe_vocabulary(where: object, folder: Path, size: int, writer: gguf.GGUFWriter) -> None:
    """Add the tokens, the special ones and the chat template, for an embedding of `size` rows."""
    if not (folder / TOKENIZER).is_file():
        raise InputError(
            f"{where}: it has no {TOKENIZER}, and a GGUF file needs the vocabulary; save the "
            "tokenizer there with transformers' save_pretrained, or use llama.cpp's "
            "convert_hf_to_gguf.py"
        )
    try:
        tokens, added = _describe_tokens(_read_tokenizer(folder / TOKENIZER), size, writer)
        stated = {
            name: read_json_object(folder / name) for name in _SETTINGS if (folder / name).is_file()
        }
        _describe_special_tokens(stated, tokens, added, writer)
        writer.add_chat_template(_find_template(folder, stated))
        if names := writer.kv_data[0].get(gguf.Keys.Tokenizer.CHAT_TEMPLATES):
            names.value.sort()  # they come from a set, and each cast must give the same bytes
    except _UnlikeError as error:
        raise beyond_us(
            where, f"fpconv knows no tokenizer in llama.cpp with the {error} of its {TOKENIZER}"
        ) from None
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{where}: its tokenizer's files are malformed, or do not fit its {CONFIG} "
            f"({first_line(error)}); download them again"
        ) from error


def _read_tokenizer(path: Path) -> Any:
    """Parse it with no copy and no second look, as it is the largest thing that a cast holds."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_BYTES:,} bytes")
    return json.loads(path.read_text("utf-8-sig"))


def _describe_tokens(
    tokenizer: Json, size: int, writer: gguf.GGUFWriter
) -> tuple[list[str], dict[str, int]]:
    """Add what tokenizer.json decides. Return the tokens, and a text's "bos" and "eos" if any."""
    model = tokenizer["model"]
    affixes = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or any(map(model.get, affixes)):
        raise _UnlikeError("model")
    merges = model["merges"]
    for index, merge in enumerate(merges):  # in place, as the pairs take far more memory
        merges[index] = merge if isinstance(merge, str) else " ".join(merge)
    tokens, kinds = _list_tokens(tokenizer, size)
    if any(merge.count(" ") != 1 for merge in merges):
        raise _UnlikeError("merges")
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(_prepends_space(tokenizer))
        writer.add_token_scores(_score_pieces(tokens, kinds, merges))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_pre_tokenizer(tokenizer))
        writer.add_token_merges(merges or [" "])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    return tokens, _find_added_ends(tokenizer)


def _list_tokens(tokenizer: Json, size: int) -> tuple[list[str], list[TokenType]]:
    """List a token and its kind for each row of the embedding."""
    model, added = tokenizer["model"], tokenizer.get("added_tokens") or []
    if any(each.get(rule) for each in added for rule in ("lstrip", "rstrip", "single_word")):
        raise _UnlikeError("rules for added tokens")
    texts = dict(zip(model["vocab"].values(), model["vocab"], strict=True))
    texts |= {each["id"]: each["content"] for each in added}
    if not 0 <= min(texts) <= max(texts) < size:
        raise ValueError(f"token {max(texts):,} is past the {size:,} rows of the embedding")
    tokens = [texts.get(index) or f"[PAD{index}]" for index in range(size)]
    if len(set(tokens)) < size:
        raise ValueError("a token has two ids")
    kinds = [TokenType.NORMAL if index in texts else TokenType.UNUSED for index in range(size)]
    for each in added:
        kinds[each["id"]] = TokenType.CONTROL if each.get("special") else TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        if not model["vocab"].keys() >= set(_BYTES):
            raise _UnlikeError("byte tokens")
        for text in _BYTES:
            kinds[model["vocab"][text]] = TokenType.BYTE
        if model.get("unk_token") in model["vocab"]:
            kinds[model["vocab"][model["unk_token"]]] = TokenType.UNKNOWN
    return tokens, kinds


def _steps(stage: Json | None) -> Iterator[Json]:
    """Yield the steps of one stage of a tokenizer, which may be a sequence of them."""
    if stage and stage["type"] == "Sequence":
        for inner in next(value for value in stage.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif stage:
        yield stage


def _name_pre_tokenizer(tokenizer: Json) -> str:
    # llama.cpp takes text to be composed already, as nearly all of it is.
    if any(step["type"] != "NFC" for step in _steps(tokenizer.get("normalizer"))):
        raise _UnlikeError("normalizer")
    *splits, last = [*_steps(tokenizer.get("pre_tokenizer"))] or [{"type": None}]
    patterns = [*map(_pattern_of, splits), *[_GPT2] * last.get("use_regex", True)]
    name = PRE_TOKENIZERS.get((tuple(patterns), bool(tokenizer["model"].get("ignore_merges"))))
    if not name or last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        raise _UnlikeError("pre_tokenizer")
    return name


def _pattern_of(step: Json) -> Any:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    # These patterns match all of any text, so to keep only the matches is to keep everything.
    keeps_all = (step.get("behavior"), step.get("invert")) in (
        ("Isolated", False),
        ("Removed", True),
    )
    regex = step["pattern"].get("Regex") if step["type"] == "Split" and keeps_all else None
    return None if regex == _DIGIT and step["invert"] else regex


def _prepends_space(tokenizer: Json) -> bool:
    """Say whether a SentencePiece tokenizer starts a text with a space."""
    match [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]:
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return bool(step.get("prepend_scheme") != "never")
        case steps if steps in ([PREPEND_SPACE, MARK_SPACES], [MARK_SPACES]):
            return PREPEND_SPACE in steps
    raise _UnlikeError("normalizer and pre_tokenizer")


def _score_pieces(tokens: list[str], kinds: list[TokenType], merges: list[str]) -> list[float]:
    """Rank SentencePiece's pieces by their merges. It joins any two that make a third."""
    pieces = {text for text, kind in zip(tokens, kinds, strict=True) if kind is TokenType.NORMAL}
    listed = set(merges)
    cuts = ((text[:at], text[at:]) for text in pieces for at in range(1, len(text)))
    if any(a in pieces and b in pieces and f"{a} {b}" not in listed for a, b in cuts):
        raise _UnlikeError("merges")
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _find_added_ends(tokenizer: Json) -> dict[str, int]:
    steps = [s for s in _steps(tokenizer.get("post_processor")) if s["type"] != "ByteLevel"]
    if not steps:
        return {}
    if [step["type"] for step in steps] != ["TemplateProcessing"]:
        raise _UnlikeError("post_processor")
    ends: dict[str, list[int]] = {"bos": [], "eos": []}
    end, special = ends["bos"], steps[0]["special_tokens"]
    for item in steps[0]["single"]:
        if "Sequence" in item:
            end = ends["eos"]
        else:
            end += special[item["SpecialToken"]["id"]]["ids"]
    if any(ids[1:] for ids in ends.values()):
        raise _UnlikeError("post_processor")
    return {role: ids[0] for role, ids in ends.items() if ids}


def _describe_special_tokens(
    stated: Mapping[str, Json], tokens: list[str], added: Mapping[str, int], writer: gguf.GGUFWriter
) -> None:
    def find_ids(role: str) -> list[int]:
        found: list[Any] = [added.get(role)]
        for settings in stated.values():
            named, numbered = settings.get(f"{role}_token"), settings.get(f"{role}_token_id")
            text = named.get("content") if isinstance(named, dict) else named
            found.append(tokens.index(text) if text and text in tokens else None)
            found += numbered if isinstance(numbered, list) else [numbered]
        return [
            index
            for index in dict.fromkeys(found)
            if type(index) is int and 0 <= index < len(tokens)
        ]

    adders = {
        "bos": [writer.add_bos_token_id],
        "unk": [writer.add_unk_token_id],
        "pad": [writer.add_pad_token_id],
        # llama.cpp stops at these three, and at tokens whose names it knows.
        "eos": [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id],
    }
    for role, own in adders.items():
        for add, index in zip(own, find_ids(role), strict=False):
            add(index)
    # What llama.cpp adds by default depends on the pre-tokenizer's name.
    writer.add_add_bos_token("bos" in added)
    writer.add_add_eos_token("eos" in added)


def _find_template(folder: Path, stated: Mapping[str, Json]) -> Any:
    """Find the chat template, or a list of named ones. As in transformers, files come first."""
    files = {path.stem: path for path in sorted((folder / _MORE_TEMPLATES).glob("*.jinja"))}
    if (folder / _TEMPLATE).is_file():
        files["default"] = folder / _TEMPLATE
    named = [
        {"name": name, "template": path.read_text("utf-8-sig")} for name, path in files.items()
    ]
    return named or stated.get(TOKENIZER_CONFIG, {}).get("chat_template") or ""
