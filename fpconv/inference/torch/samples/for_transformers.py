"""Samples for transformers models, chosen by the arguments that `forward` takes."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fpconv.core.errors import InputError, counted
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.loading import LOCAL, library_of
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.samples.signals import picture, speech
from fpconv.inference.torch.samples.texts import CAPTIONS, TEXTS

_SOUND = ("input_features", "input_values")
_PICTURES = ("pixel_values", "pixel_values_videos", "flattened_patches")
_SECONDS = 4
_MOST_LOGITS = 320_000  # texts × vocabulary, which keeps the logits under 100 MB
_VOCABULARIES = ("tokenizer*", "vocab.*", "*.model")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def transformers_sample(
    saved: SavedModel, module: Any, which: int, prompts: Sequence[str]
) -> Sample:
    if "clip_input" in signature(module.forward).parameters:  # a safety checker gives only flags
        sample = transformers_sample(saved, module.vision_model, which, ())
        return replace(sample, forward=_image_embedding)
    maker = _Maker(saved, module, which, prompts)
    takes, config = maker.takes, module.config
    has_picture = takes_pictures(module)
    has_sound = any(name in takes for name in _SOUND)
    if "input_ids" in takes and (has_picture or has_sound) and module.can_generate():
        maker.add_conversation(has_picture)
    else:
        if has_picture:
            maker.add_picture()
        elif has_sound:
            maker.add_sound()
        if "input_ids" in takes:
            maker.add_text([CAPTIONS[which]] if maker.inputs or saved.name else None)
    if not maker.inputs:
        raise ValueError("it takes no text, picture or sound")
    feeds_itself = type(module).__name__.endswith(("Classification", "QuestionAnswering"))
    if config.is_encoder_decoder and "decoder_input_ids" in takes and not feeds_itself:
        maker.add_answers()
    if "use_cache" in takes:
        maker.inputs["use_cache"] = False
    sample = Sample(", and ".join(maker.parts), kwargs=maker.inputs, warnings=maker.warnings)
    if saved.name.startswith("text_encoder") and "t5" not in config.model_type:
        sample.forward = _with_hidden_state
    return sample


def _image_embedding(module: Any, **inputs: Any) -> dict[str, Tensor]:
    return {"image_embeds": module.visual_projection(module.vision_model(**inputs)[1])}


def _with_hidden_state(module: Any, **inputs: Any) -> dict[str, Any]:
    """Also return the last hidden state but one, which pipelines such as SDXL's take."""
    outputs = dict(module(**inputs, output_hidden_states=True))
    return outputs | {"hidden_states": outputs["hidden_states"][-2]}


def load_preprocessor(saved: SavedModel, kind: str, files: Sequence[str], in_pipeline: str) -> Any:
    """Load a tokenizer or processor, or None. In a pipeline, tokenizer_2 is text_encoder_2's."""
    folder = saved.folder
    number = folder.name.rpartition("_")[2]
    beside = folder.parent / (f"{in_pipeline}_{number}" if number.isdigit() else in_pipeline)
    for place in filter(None, (saved.adapter, folder, beside)):
        if any(any(place.glob(pattern)) for pattern in files):
            return getattr(library_of(saved), kind).from_pretrained(place, **LOCAL)
    return None


def load_tokenizer(saved: SavedModel) -> Any:
    return load_preprocessor(saved, "AutoTokenizer", _VOCABULARIES, "tokenizer")


def most_tokens(config: Any) -> int:
    """Give the length of the longest text that a model takes."""
    limit: int = getattr(config, "max_position_embeddings", None) or 0
    return limit - 2 if limit > 2 else 4096  # some models count positions from 2


def takes_pictures(module: Any) -> bool:
    return any(name in signature(module.forward).parameters for name in _PICTURES)


class _Maker:
    """Gathers a sample's arguments, and the words that describe it."""

    def __init__(self, saved: SavedModel, module: Any, which: int, prompts: Sequence[str]) -> None:
        self.saved, self.module = saved, module
        self.which, self.prompts = which, prompts
        self.takes = signature(module.forward).parameters
        self.config = module.config
        self.inputs: dict[str, Any] = {}
        self.parts: list[str] = []
        self.warnings: list[str] = []

    def _add(self, values: Any) -> None:
        self.inputs |= {name: value for name, value in values.items() if name in self.takes}

    def _tokens(self, texts: Sequence[str], config: Any, *, special: bool) -> list[Tensor]:
        tokenizer, limit = load_tokenizer(self.saved), most_tokens(config)
        if tokenizer is not None:
            rows = tokenizer(
                list(texts), add_special_tokens=special, truncation=True, max_length=limit
            )["input_ids"]
            if self.prompts and max(map(len, rows)) == limit:
                self.warnings.append(f"a prompt was cut to {counted(limit, 'token')}")
            return [torch.tensor(row, dtype=torch.long) for row in rows]
        if self.prompts:
            raise InputError(
                f"{self.saved.label}: it has no tokenizer to read a prompt with; "
                "add its files, or give input_ids with --inputs FILE.npz"
            )
        self.warnings = ["it has no tokenizer, so random tokens stood in for text"]
        random = np.random.default_rng([self.which, special])
        size, first = (len(texts), min(limit, 32)), min(4, config.vocab_size - 1)
        ids = torch.from_numpy(random.integers(first, config.vocab_size, size))
        end = getattr(config, "eos_token_id", None)
        if special and isinstance(end, int) and 0 <= end < config.vocab_size:
            # BART's and T5's classifiers read the end token, and need as many in each text.
            ids[ids == end] = (end + 1) % config.vocab_size
            ids[:, -1] = end
        return list(ids)

    def add_text(self, texts: Sequence[str] | None = None) -> None:
        pairs: Sequence[tuple[str, str]] = TEXTS[self.which]
        whole = self.module.can_generate() and not self.config.is_encoder_decoder
        config = self.config.get_text_config(encoder=self.config.is_encoder_decoder or None)
        if whole:
            pairs = pairs[: max(_MOST_LOGITS // config.vocab_size, 1)]
        texts = self.prompts or texts or [" ".join(pair) if whole else pair[0] for pair in pairs]
        padding = getattr(config, "pad_token_id", None)
        kind = type(self.module).__name__
        if padding is None and kind.endswith("SequenceClassification"):
            texts = [" ".join(texts)]  # it could not tell where the rows of a batch end
        rows = self._tokens(texts, config, special=True)
        ids, mask = _padded(rows, padding)
        if kind.endswith("MultipleChoice"):
            ids, mask = ids[None], mask[None]
        self._add({"input_ids": ids, "attention_mask": mask})
        what = counted(len(rows), "built-in text")
        if self.prompts:
            what = "your prompt" if len(rows) == 1 else f"your {len(rows)} prompts"
        elif self.warnings:
            what = counted(len(rows), "random text")
        self.parts.append(f"{what} of {counted(int(mask.sum()), 'token')}")

    def add_answers(self) -> None:
        """Add what the decoder is fed, as if it had written it."""
        batch = len(next(iter(self.inputs.values())))
        pairs = TEXTS[self.which]
        answers = [pairs[row % len(pairs)][1] for row in range(batch)]
        whose = ""
        if self.prompts and "input_ids" not in self.inputs:
            answers, whose = [" ".join(self.prompts)], "your prompt of "
        config = self.config.get_text_config(decoder=True)
        holders = (self.config, getattr(self.module, "generation_config", None), config)
        starts = (
            getattr(holder, name, None)
            for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id")
            for holder in holders
        )
        start = torch.tensor([next((token for token in starts if isinstance(token, int)), 0)])
        rows = [torch.cat([start, row]) for row in self._tokens(answers, config, special=False)]
        ids, mask = _padded(rows, getattr(config, "pad_token_id", None))
        self._add({"decoder_input_ids": ids, "decoder_attention_mask": mask})
        self.parts.append(f"{whose}{counted(int(mask.sum()), 'token')} for the decoder")

    def add_picture(self) -> None:
        config = getattr(self.config, "vision_config", getattr(self.config, "encoder", self.config))
        frames = getattr(config, "num_frames", None)
        processor = load_preprocessor(
            self.saved, "AutoImageProcessor", _PROCESSORS, "feature_extractor"
        )
        if processor is not None and not frames:
            self._add(processor(images=self._photo(), return_tensors="pt"))
        else:
            size = getattr(config, "image_size", 224)
            height, width = (size, size) if isinstance(size, int) else size
            image = torch.from_numpy(picture(self.which, height, width)).permute(2, 0, 1)
            image = image[torch.arange(getattr(config, "num_channels", 3)) % 3]
            image = (image - image.mean()) / image.std()
            if frames:
                image = torch.stack([image.roll(2 * frame, -1) for frame in range(frames)])
            self.inputs[next(name for name in _PICTURES if name in self.takes)] = image[None]
        self.parts.append(f"a generated {'video' if frames else 'picture'}")

    def _photo(self) -> Any:
        from PIL import Image

        return Image.fromarray((255 * picture(self.which, 336, 336)).astype(np.uint8))

    def add_sound(self) -> None:
        extractor = load_preprocessor(
            self.saved, "AutoFeatureExtractor", _PROCESSORS, "feature_extractor"
        )
        if extractor is None and self.config.model_type == "whisper":
            extractor = library_of(self.saved).WhisperFeatureExtractor(self.config.num_mel_bins)
        rate = getattr(extractor, "sampling_rate", 16_000)
        sound = speech(self.which, rate, _SECONDS)
        if extractor is not None:
            self._add(extractor(sound, sampling_rate=rate, return_tensors="pt"))
        elif "input_values" in self.takes:
            self.inputs["input_values"] = torch.from_numpy(sound / sound.std())[None]
        else:
            raise ValueError(f"it has no {_PROCESSORS[0]}")
        self.parts.append(f"{_SECONDS} s of synthetic speech")

    def add_conversation(self, has_picture: bool) -> None:
        """Add a picture and a text, as the processor of a multimodal model lays them out."""
        try:
            processor = load_preprocessor(self.saved, "AutoProcessor", _PROCESSORS, "processor")
        except ImportError:  # many need torchvision; the report names what then goes unused
            processor = None
        if not (has_picture and hasattr(processor, "image_processor")):
            self.add_text()
            return
        processor.image_processor.do_image_splitting = False  # or it makes 17 pictures of one
        marker = getattr(processor, "boi_token", None) or getattr(processor, "image_token", "")
        text = " ".join(self.prompts) or CAPTIONS[self.which]
        self.inputs |= processor(images=self._photo(), text=f"{marker}{text}", return_tensors="pt")
        self.parts.append(f"a generated picture with {'your prompt' if self.prompts else 'a text'}")


def _padded(rows: list[Tensor], padding: int | None) -> tuple[Tensor, Tensor]:
    ids = pad_sequence(rows, batch_first=True, padding_value=max(padding or 0, 0))
    return ids, pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
