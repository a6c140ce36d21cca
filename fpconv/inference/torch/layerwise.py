"""Running a language model a layer at a time, with its weights left in their files.

transformers builds the model from stand-ins for the files' tensors, so its own loader does the
renaming and fusing, and its own modules the arithmetic. A weight is read, and decoded if it is
scaled, for the product that needs it, and is dropped after. No part of this knows an architecture.

    with open_layerwise(saved) as model:
        for layer in model.layers(batches):
            layer.run(observer)                  # see what each of its matrices is given
            model.weights.replace(name, values)
            layer.run()                          # the next layer gets these outputs
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from math import prod
from queue import SimpleQueue
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from fpconv.arrays.tensors import torch_dtype, words_of
from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import FLOAT64
from fpconv.inference.evaluator import Outputs, RunError
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.activations import find_input_scales, round_to_nvfp4
from fpconv.inference.torch.arithmetic import HALVES, Arithmetic, lazy_matrix_of
from fpconv.inference.torch.deferred import Deferred, Region, sizes_of
from fpconv.inference.torch.evaluator import TorchEvaluator
from fpconv.inference.torch.lazy import LazyWeight, lazy
from fpconv.inference.torch.loading import LOCAL, is_language_model, library_of, load, quietly
from fpconv.inference.torch.samples.sample import Sample
from fpconv.kernels.numpy_convert import widen_words
from fpconv.source.loaders import LOADER_NAME, is_plain
from fpconv.source.source import open_source

_DECODED_AT_ONCE = 1 << 17  # values, which stay in the cache as float64


class NotLayerwiseError(InputError):
    """The model cannot be run a layer at a time."""


class Matrix(NamedTuple):
    """A stored weight, or one expert's part of it."""

    name: str  # in its file
    expert: tuple[int, ...] = ()  # its index on the axes before the last two


# It is given the matrices that one product read, which are several if the loader fused them, and
# the rows that they multiplied, as [tokens, inputs]. An expert gets only its own tokens.
InputObserver = Callable[[tuple[Matrix, ...], torch.Tensor], None]


class FileWeights:
    """A model's tensors by their stored names. Each use reads them, or what replaced them."""

    def __init__(
        self, tensors: Mapping[str, Tensor], input_scales: Mapping[str, float] | None = None
    ) -> None:
        self.tensors, self.input_scales = tensors, input_scales or {}
        self._replaced: dict[str, Tensor | torch.Tensor] = {}
        self.matrices_read: dict[Matrix, None] = {}  # in order, since it was last cleared
        # By name, for weights that `orient` has seen: whether the last axis is that of the outputs.
        self.is_transposed: dict[str, bool] = {}
        self._last_read: tuple[str, Region] = "", ()

    @property
    def scaled_bits(self) -> int | None:
        """The bits that a value of the narrowest scaled weights takes, with its scales."""
        scaled = (8 * t.size // t.count for t in self.tensors.values() if t.parts and t.count)
        return min((min(bits, 8) for bits in scaled), default=None)

    def replace(self, name: str, values: Tensor | torch.Tensor | None) -> None:
        """Use other values of the same shape from now on, or with None the file's again."""
        if values is not None and tuple(values.shape) != self.tensors[name].shape:
            raise ValueError(f"{name} has the shape {self.tensors[name].shape}, not {values.shape}")
        self._replaced[name] = self.tensors[name] if values is None else values

    def read(self, name: str, region: Region | None = None) -> torch.Tensor:
        """Read a tensor as it now stands, in its stored type, or in float32 if it is scaled."""
        tensor = self._replaced.get(name, self.tensors[name])
        region = region or tuple(slice(0, size) for size in tensor.shape)
        self._last_read = name, region
        if len(region) >= 2 and prod(sizes_of(region[:-2])) == 1:
            self.matrices_read[Matrix(name, tuple(part.start for part in region[:-2]))] = None
        return tensor[region] if isinstance(tensor, torch.Tensor) else _read_region(tensor, region)

    def round_inputs(self, rows: torch.Tensor, weight: LazyWeight) -> torch.Tensor:
        """Round what a weight multiplies as its runtime would, if it has an input scale."""
        self.matrices_read.clear()
        weight.read(lambda values: values[:1, :1])  # which shows its stored name
        scales = (self.input_scales.get(matrix.name) for matrix in self.matrices_read)
        return round_to_nvfp4(rows, scale) if (scale := next(scales, None)) else rows

    def orient(self, weight: LazyWeight) -> None:
        """Find which way round a product's weight, of [inputs, outputs], is stored."""
        weight.read(lambda values: values[:1, :2])
        name, region = self._last_read
        self.is_transposed[name] = sizes_of(region)[-2:] == [1, 2]

    def stand_ins(self) -> dict[str, torch.Tensor]:
        """Make a state dict that holds no floats."""
        state = {}
        for name, tensor in self.tensors.items():
            if tensor.dtype.format:
                like = torch.empty(tensor.shape, dtype=_type_to_read(tensor), device="meta")
                state[name] = lazy(Deferred(like, partial(self.read, name)), like.dtype)
            elif torch_dtype(tensor.dtype.name):
                state[name] = self.read(name)
        return state


def _type_to_read(tensor: Tensor) -> torch.dtype:
    dtype = torch_dtype(tensor.dtype.name)
    return dtype if dtype and (dtype in HALVES or not tensor.dtype.format) else torch.float32


def _read_region(tensor: Tensor, region: Region) -> torch.Tensor:
    """Read the one run of a file that holds a region, and cut the region out of it."""
    sizes = sizes_of(region)
    ranged = next((axis + 1 for axis, size in enumerate(sizes) if size != 1), len(sizes))
    start = sum(region[axis].start * prod(tensor.shape[axis + 1 :]) for axis in range(ranged))
    values = torch.empty([*sizes[:ranged], *tensor.shape[ranged:]], dtype=_type_to_read(tensor))
    flat, fmt = values.view(-1), tensor.dtype.format
    if fmt and values.dtype != torch_dtype(fmt.name):
        buffer = np.empty(min(_DECODED_AT_ONCE, len(flat)), tensor.dtype.word)
        for at in range(0, len(flat), _DECODED_AT_ONCE):
            part = flat[at : at + _DECODED_AT_ONCE].numpy()
            words = tensor.read(start + at, buffer[: part.size])
            part[:] = widen_words(words, fmt, FLOAT64).view(np.float64)
    elif len(flat) and (words := tensor.read(start, buffer := words_of(flat))) is not buffer:
        buffer[:] = words
    return values[(slice(None),) * ranged + region[ranged:]]


@contextmanager
def open_layerwise(
    saved: SavedModel, dtype: torch.dtype | None = torch.float32
) -> Iterator["LayerwiseModel"]:
    """Open a language model to run in `dtype`, or in its config's type if that is None.

    Raise NotLayerwiseError if it is of another kind, and InputError if it does not load.
    """
    if not is_language_model(saved):
        raise NotLayerwiseError(f"{saved.label}: it is not a causal language model")
    if saved.file:
        with open_source(saved.file) as source, source.shards[0].reading():
            yield LayerwiseModel(saved, FileWeights(_view_for_loader(saved, source.tensors)), dtype)
        return
    with open_source(saved.folder) as source, ExitStack() as stack:
        named = (each for each in source.sets if LOADER_NAME.fullmatch(str(each.name)))
        own = [each for each in named if not each.name.name.startswith("adapter_")]
        # As a loader does, prefer safetensors with no variant.
        own.sort(key=lambda each: (not is_plain(each.name), each.name.suffix != ".safetensors"))
        if not own or (own[1:] and not is_plain(own[0].name)):
            raise NotLayerwiseError(f"{saved.label}: it has no one set of weights to load")
        for shard in own[0].shards:
            stack.enter_context(shard.reading())
        tensors = {t.local_name: t for t in own[0].tensors if not t.marker}
        yield LayerwiseModel(saved, FileWeights(tensors, find_input_scales(own[0].tensors)), dtype)


def _view_for_loader(saved: SavedModel, stored: Sequence[Tensor]) -> dict[str, Tensor]:
    """View a GGUF file's tensors as the parameters of its transformers model."""
    from fpconv.llamacpp.architectures import Hyperparameters
    from fpconv.llamacpp.tensors import view_like

    library, hyperparameters = library_of(saved), Hyperparameters(saved.label, saved.config)
    with quietly(library), torch.device("meta"):
        config = library.AutoConfig.from_pretrained(saved.folder, **LOCAL)
        parameters = library.AutoModelForCausalLM.from_config(config).named_parameters()
    wanted = [
        replace(stored[0], name=name, local_name=name, shape=tuple(value.shape), count=-1)
        for name, value in parameters
    ]
    viewed, rest = view_like(stored, wanted, hyperparameters)
    if rest:
        raise InputError(
            f"{saved.label}: transformers has no place for its {rest[0].name}; "
            "measure it with llama-perplexity --kl-divergence"
        )
    return {tensor.name: tensor for tensor in viewed}


class LayerwiseModel:
    """The `Evaluator` of a language model. A sample is token ids, as [rows, tokens], unpadded.

    The model is cut in two. `run` gives the last hidden states, and `logits` takes a few of those
    at a time, as the logits of all would be the largest thing in memory.
    """

    def __init__(self, saved: SavedModel, weights: FileWeights, dtype: torch.dtype | None) -> None:
        self.saved, self.weights = saved, weights
        self.loaded = load(saved, dtype, weights.stand_ins())
        self.module: Any = self.loaded.module
        if weights.input_scales:
            vars(self.module)["round_inputs"] = weights.round_inputs
        self.blocks = dict(_find_layers(self.module, ""))  # by name
        takes = signature(self.module.forward).parameters
        self._settings = {"use_cache": False} if "use_cache" in takes else {}
        try:
            with quietly(library_of(saved)):
                self._cut_off_head()
        except RunError as error:
            raise NotLayerwiseError(
                f"{saved.label}: {type(self.module).__name__} does not run a layer at a time "
                f"({error})"
            ) from error

    def _cut_off_head(self) -> None:
        """Find the part that holds the layers, and make sure that the rest goes token by token."""
        finished = []
        holders = {name.rpartition(".")[0] for name in self.blocks}
        with ExitStack() as hooks:
            for name, part in self.module.named_modules():
                if name and any(holder.startswith(f"{name}.") for holder in holders):
                    hook = part.register_forward_hook(lambda *call: finished.append(call))
                    hooks.enter_context(hook)
            ids = torch.arange(3, 9)[None]  # any tokens will do
            whole = Sample("", kwargs={"input_ids": ids, **self._settings})
            (outputs,) = TorchEvaluator(self.module, torch.float32).run([whole])
        if not (finished and "logits" in outputs):
            raise RunError("it has no list of layers that leads to logits")
        self.body, _, self._body_output = finished[-1]
        wanted = outputs["logits"][0, 2:5]
        hidden = _first_of(self._body_output)[0, 2:5]
        found = self.logits(hidden, torch.float32)
        self.width, self.vocabulary = hidden.shape[-1], wanted.shape[-1]
        if found.shape != wanted.shape or (found - wanted).norm() > 1e-3 * wanted.norm():
            raise RunError("its head does not take each token alone")

    def sample(self, ids: torch.Tensor, description: str = "") -> Sample:
        """Make a sample on which any evaluator of `module` gives `hidden`, as `run` does."""
        inputs = {"input_ids": ids, **self._settings}
        return Sample(description, kwargs=inputs, forward=self._run_body)

    def run(self, samples: Sequence[torch.Tensor]) -> list[Outputs]:
        """Give each batch's last hidden states, as `hidden`, with a row for each token."""
        return TorchEvaluator(self.module).run([self.sample(ids) for ids in samples])

    def _run_body(self, module: nn.Module, **inputs: Any) -> Outputs:
        outputs = {}

        def keep(part: nn.Module, args: Any, output: Any) -> Any:
            outputs["hidden"] = _first_of(output).flatten(0, 1)
            return _with_first(output, _first_of(output)[:, -1:])  # the head gets a token a row

        with self.body.register_forward_hook(keep):
            module(**inputs)
        return outputs

    def head_sample(self, hidden: torch.Tensor) -> Sample:
        """Make a sample that gives the `logits` of some rows of `hidden`."""
        return Sample("", kwargs={"hidden": hidden}, forward=self._run_head, casts_inputs=False)

    def logits(self, hidden: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Run the head on some rows of `hidden`, with whatever the model does to its result."""
        (outputs,) = TorchEvaluator(self.module, dtype).run([self.head_sample(hidden)])
        logits: torch.Tensor = outputs["logits"]
        return logits

    def _run_head(self, module: nn.Module, hidden: torch.Tensor) -> Outputs:
        output = _with_first(self._body_output, hidden[None])
        ids = torch.zeros(1, len(hidden), dtype=torch.long)
        with patch.object(self.body, "forward", lambda *args, **kwargs: output):
            return {"logits": module(input_ids=ids, **self._settings).logits[0]}

    def layers(self, batches: Sequence[torch.Tensor]) -> Iterator["PausedLayer"]:
        """Stop before each layer in turn, with its inputs for every batch.

        Each batch is a forward pass of the model's own code, which waits in a thread of its own
        while the caller has the layer. So whatever a model hands from layer to layer is kept.
        """
        with ExitStack() as stack:
            for name, block in self.blocks.items():
                pausing = partial(_pause_before, name, block.forward)
                stack.enter_context(patch.object(block, "forward", pausing))
            stack.enter_context(self.body.register_forward_hook(_end_pass))
            passes = [
                stack.enter_context(_Pass(partial(self._run_to_head, ids))) for ids in batches
            ]
            calls = [each.resume(None) for each in passes]
            while waiting := [call for call in calls if call]:
                layer = PausedLayer(waiting[0].name, self, waiting)
                yield layer
                outputs = layer.run() if layer.outputs is None else layer.outputs
                layer.calls, layer.outputs = [], None
                calls = [each.resume(output) for each, output in zip(passes, outputs, strict=True)]

    def _run_to_head(self, ids: torch.Tensor) -> None:
        with torch.no_grad():
            self.module(input_ids=ids, **self._settings)

    def generate(
        self,
        prompts: torch.Tensor,
        steps: int,
        dtype: torch.dtype | None = None,
        *,
        in_memory: bool = False,
        **settings: Any,
    ) -> torch.Tensor:
        """Continue each row by `steps` tokens: greedily, or as transformers' `settings` say.

        Each step reads every weight again, unless `in_memory`, which holds them all meanwhile and
        runs torch's own kernels. The seed is fixed.
        """
        library = library_of(self.saved)
        config = library.GenerationConfig(max_new_tokens=steps, **{"do_sample": False} | settings)

        def write(module: Any) -> torch.Tensor:
            mask = torch.ones_like(prompts)
            with patch.object(module, "generation_config", config), quietly(library, bars=False):
                written: torch.Tensor = module.generate(input_ids=prompts, attention_mask=mask)
            return written[:, prompts.shape[1] :]

        if in_memory:
            with _weights_in_memory(self.module, dtype), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return write(self.module)
        (outputs,) = TorchEvaluator(self.module, dtype).run([Sample("", forward=write)])
        tokens: torch.Tensor = outputs["output"]
        return tokens


def _find_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """List the members of the outermost lists of modules."""
    for name, part in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(part, nn.ModuleList):
            yield prefix + name, part
        else:
            yield from _find_layers(part, f"{prefix}{name}.")


def _first_of(output: Any) -> torch.Tensor:
    first: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return first


def _with_first(output: Any, first: torch.Tensor) -> Any:
    if not isinstance(output, dict):
        return first if isinstance(output, torch.Tensor) else (first, *output[1:])
    output = copy.copy(output)
    output[next(iter(output))] = first
    return output


@contextmanager
def _weights_in_memory(module: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    read: dict[int, torch.Tensor] = {}  # tied weights are read once
    with ExitStack() as undo:
        tables: list[Any] = [t for m in module.modules() for t in (m._parameters, m._buffers)]
        for table in tables:
            for name, value in table.items():
                if isinstance(value, LazyWeight):
                    if id(value) not in read:
                        read[id(value)] = value.read().to(dtype or value.dtype)
                    undo.callback(table.__setitem__, name, value)
                    table[name] = read[id(value)]
        yield


class LayerCall(NamedTuple):
    """What the model gives a layer for one batch. The hidden states come first."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class PausedLayer:
    """A layer that is about to run. It may be run any number of times, with other weights."""

    name: str
    model: LayerwiseModel
    calls: list[LayerCall]
    outputs: list[Any] | None = None  # of the last `run`, which the next layer will be given

    def run(self, observer: InputObserver | None = None) -> list[Any]:
        """Run the layer on every batch, with the weights as they now stand."""
        block, weights = self.model.blocks[self.name], self.model.weights
        read = weights.matrices_read

        def hook(func: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
            read.clear()
            result = compute()
            if observer and read and (weight := lazy_matrix_of(func, args)) is not None:
                matrices = tuple(read)
                if matrices[0].name not in weights.is_transposed:
                    weights.orient(weight)
                observer(matrices, args[-2])
            return result

        self.outputs = None
        with torch.no_grad(), Arithmetic(hook, self.model.module):
            self.outputs = [block.forward(*call.args, **call.kwargs) for call in self.calls]
        return self.outputs


class _Pass(threading.Thread):
    """A forward pass as a coroutine: it runs only while its caller waits in `resume`."""

    def __init__(self, forward: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._forward = forward
        self._calls: SimpleQueue[LayerCall | Exception | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    def __enter__(self) -> "_Pass":
        self.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._results.put(GeneratorExit)
        self.join()

    def resume(self, result: Any) -> LayerCall | None:
        """Hand over a layer's result, and wait for the call of the next one. None is the end."""
        self._results.put(result)
        if isinstance(call := self._calls.get(), Exception):
            raise call
        return call

    def wait_for(self, call: LayerCall | None) -> Any:
        if call:
            self._calls.put(call)
        if (result := self._results.get()) is GeneratorExit:
            raise GeneratorExit
        return result

    def run(self) -> None:
        try:
            self.wait_for(None)
            self._forward()
        except GeneratorExit:
            self._calls.put(None)
        except Exception as error:  # a model's code may raise anything
            self._calls.put(error)


def _pause_before(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    if isinstance(thread, _Pass):
        return thread.wait_for(LayerCall(name, args, kwargs))
    return forward(*args, **kwargs)


def _end_pass(*call: Any) -> None:
    """Stop a paused pass once it is through the layers, as nobody waits for its logits."""
    if isinstance(threading.current_thread(), _Pass):
        raise GeneratorExit
