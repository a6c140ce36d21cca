"""Checking a language model by its predictions, a layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch

from fpconv.checking.comparison import Comparison
from fpconv.checking.findings import Generation, ModelCheck, OutputDifference, Tolerance
from fpconv.checking.judge import Reference, compare_runs, must_run_unfused, warn_of_unchecked
from fpconv.checking.plain_load import PLAIN_TOKENS, try_plain_load
from fpconv.checking.predictions import Side, compare_predictions
from fpconv.core.errors import InputError
from fpconv.inference.evaluator import RunError
from fpconv.inference.saved import SavedModel
from fpconv.inference.text import read_text
from fpconv.inference.torch.evaluator import torch_dtype
from fpconv.inference.torch.layerwise import LayerwiseModel, NotLayerwiseError, open_layerwise
from fpconv.inference.torch.loading import narrow_as_stored, require_loaded, stored_format
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.corpus import Corpus, CorpusMaker
from fpconv.inference.torch.samples.for_transformers import takes_pictures
from fpconv.inference.torch.samples.sample import Sample, given_sample
from fpconv.inference.torch.watch import Run
from fpconv.report.progress import Progress

_PROMPT = "The best way to learn a new language is"
_GENERATED = 24  # tokens


def check_language_model(comparison: Comparison) -> list[list[ModelCheck]]:
    """Judge each candidate on each sample. Raise NotLayerwiseError before any has been run."""
    options, source = comparison.options, comparison.source
    # --tolerance is a limit on how two models' outputs differ as each is loaded.
    as_loaded = options.tolerance is not None and not (comparison.target or comparison.is_cast)
    comparison.say("loading")
    with ExitStack() as stack:
        model = stack.enter_context(open_layerwise(source, None if as_loaded else torch.float32))
        require_loaded(source, model.loaded)
        tested = []
        for candidate in comparison.candidates:
            try:
                tested.append(_open_candidate(comparison, candidate, model, stack))
            except NotLayerwiseError:
                raise
            except InputError as error:
                return [[comparison.judge_unloadable(candidate, error)]]
        return _LanguageCheck(comparison, model, tested).run()


def _open_candidate(
    comparison: Comparison, candidate: SavedModel, source: LayerwiseModel, stack: ExitStack
) -> LayerwiseModel:
    if candidate is comparison.source:
        return source
    model = stack.enter_context(open_layerwise(candidate, torch_dtype(comparison.loaded_in)))
    require_loaded(candidate, model.loaded, source.loaded.missing)
    if (dtype := torch_dtype(comparison.target)) and not comparison.forced:
        narrow_as_stored(model.module, dtype)
    return model


class _LanguageCheck:
    def __init__(
        self, comparison: Comparison, source: LayerwiseModel, tested: list[LayerwiseModel]
    ) -> None:
        self.comparison, self.options = comparison, comparison.options
        self.source, self.tested, self.forced = source, tested, torch_dtype(comparison.forced)
        self.texts = CorpusMaker(source.saved, source.module.config)
        self.references: list[Run] = []

    def run(self) -> list[list[ModelCheck]]:
        corpora = list(self._choose_corpora())
        by_sample = [self._judge_predictions(corpus) for corpus in corpora]
        by_sample += [self._judge_outputs(sample) for sample in self._choose_other_samples()]
        firsts, ids = by_sample[0], corpora[0].batches[0] if corpora else torch.arange(3, 19)[None]
        for model, check in zip(self.tested, firsts, strict=True):
            check.warnings += warn_of_unchecked(self.source.loaded, self.references)
            # A dense model was built by its own loader here, so that has been seen to work.
            if check.ok and (self.comparison.is_cast or model.saved.quantisation):
                self._try_plain_load(model, check, ids[:1, :PLAIN_TOKENS])
        if (self.options.generate or self.options.html) and corpora and self.texts.tokenizer:
            self._generate(firsts)
        return [list(checks) for checks in zip(*by_sample, strict=True)]

    def _choose_corpora(self) -> Iterator[Corpus]:
        """Take the user's texts, or else the built-in ones. A repair has not seen those."""
        options = self.options
        if options.text:
            yield self.texts.of_text(read_text(options.text), str(options.text))
        if options.prompts:
            yield self.texts.of_prompts(options.prompts)
        if not (options.text or ((options.prompts or options.inputs) and not options.rescale)):
            yield self.texts.built_in()

    def _choose_other_samples(self) -> Iterator[Sample]:
        module, options = self.source.module, self.options
        yield from (given_sample(inputs, module) for inputs in options.inputs)
        if takes_pictures(module) and not (options.inputs or options.text):
            sample = built_in_sample(self.source.saved, module, options.rescale, options.prompts)
            if sample.kwargs.keys() - {"input_ids", "attention_mask", "use_cache"}:
                yield sample

    def _tolerance(self, model: LayerwiseModel) -> Tolerance:
        return self.comparison.tolerance(model.saved, model.weights.scaled_bits)

    def _judge_outputs(self, sample: Sample) -> list[ModelCheck]:
        source = self.source
        reference = Reference(source.module, sample, source.saved.label, None, self.comparison.say)
        self.references.append(reference.run)
        return [
            reference.judge(m.module, self.forced, self._tolerance(m), same_weights=m is source)
            for m in self.tested
        ]

    def _judge_predictions(self, corpus: Corpus) -> list[ModelCheck]:
        reference = Side(self.source, watched=True)
        unfused = must_run_unfused(stored_format(self.source.module), self._tolerance(self.source))
        sides = [Side(model, self.forced, watched=True, unfused=unfused) for model in self.tested]
        # The noise floor: what the source itself loses in bfloat16, which many are trained in.
        is_floor = self.tested[0] is self.source and self.forced == torch.bfloat16
        is_exact = self.source.module.dtype == torch.float32
        floor = [Side(self.source, torch.bfloat16)] if is_exact and not is_floor else []
        found = self._compare(reference, sides + floor, corpus)
        noise = found[-1] if is_exact and found[-1].kl is not None else None
        checks = [self._judge(reference, side, noise, corpus) for side in sides]
        for side, check in zip(sides, checks, strict=True):
            keeps_wide = getattr(side.model.module, "_keep_in_fp32_modules", None)
            dtype = torch_dtype(self.comparison.target)
            if keeps_wide and dtype and not check.ok and not side.model.saved.quantisation:
                with open_layerwise(side.model.saved, dtype) as model:
                    self._compare(reference, [as_loaded := Side(model, watched=True)], corpus)
                    check.as_loaded = self._judge(reference, as_loaded, noise, corpus)
        return checks

    def _compare(
        self, reference: Side, sides: list[Side], corpus: Corpus
    ) -> list[OutputDifference]:
        progress = Progress.of(self.options.progress)
        found = compare_predictions(reference, sides, corpus.batches, progress)
        assert reference.run
        if reference.run.crash:
            raise InputError(
                f"{self.source.saved.label}: it does not run on {corpus.description} "
                f"({reference.run.crash}); see that its tokenizer belongs to it"
            )
        self.references.append(reference.run)
        return found

    def _judge(
        self, reference: Side, side: Side, noise: OutputDifference | None, corpus: Corpus
    ) -> ModelCheck:
        assert reference.run and side.run
        same = side.model.saved is self.source.saved
        check = compare_runs(reference.run, side.run, corpus.description, same, self.source.blocks)
        check.warnings += corpus.warnings
        if not check.problem:
            noisy = torch.bfloat16 in (reference.run.format, side.run.format)
            found = side.predictions.result()
            check.outputs = [self._tolerance(side.model).judge("logits", found, noise, noisy)]
            if side.predictions.is_reference_broken:
                check.problem, check.overflow = "logits is not finite even in the reference", None
        return check

    def _try_plain_load(self, model: LayerwiseModel, check: ModelCheck, ids: torch.Tensor) -> None:
        def run_from_files() -> tuple[torch.Tensor, torch.Tensor]:
            expected, found = (m.logits(m.run([ids])[0]["hidden"]) for m in (self.source, model))
            return expected, found

        sample = Sample("", kwargs={"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        size = sum(value.nbytes for value in model.module.parameters())
        check.plain_load = try_plain_load(
            self.comparison, model.saved, size, sample, run_from_files
        )

    def _generate(self, checks: list[ModelCheck]) -> None:
        tokenizer = self.texts.tokenizer
        prompt = self.options.prompts[0] if self.options.prompts else _PROMPT
        ids = self.texts.of_prompts([prompt]).batches[0]
        progress = Progress.of(self.options.progress)
        progress.stage("generating", (1 + len(self.tested)) * _GENERATED)

        def write(model: LayerwiseModel, dtype: torch.dtype | None) -> str:
            with model.module.register_forward_hook(lambda *call: progress.advance()):
                try:
                    return str(tokenizer.decode(model.generate(ids, _GENERATED, dtype)[0]))
                except RunError as error:
                    return f"(it cannot generate: {error})"

        wanted = write(self.source, None)
        for model, check in zip(self.tested, checks, strict=True):
            check.generation = Generation(prompt, wanted, write(model, self.forced))
