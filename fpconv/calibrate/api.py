"""A calibration from start to end: get text, round every layer, and measure the result."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch

from fpconv.calibrate.codes import count_matrices
from fpconv.calibrate.judge import compare_roundings
from fpconv.calibrate.layers import UNREACHED, Calibrator
from fpconv.calibrate.report import CalibrationReport
from fpconv.calibrate.sensitivity import Sensitivities, measure_sensitivities
from fpconv.calibrate.staging import Calibration, Store
from fpconv.calibrate.text import Samples, cut_text, write_text
from fpconv.core.errors import InputError, OutputError, first_line
from fpconv.core.formats import BFLOAT16
from fpconv.inference.evaluator import RunError
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.arithmetic import is_native
from fpconv.inference.torch.layerwise import LayerwiseModel, NotLayerwiseError, open_layerwise
from fpconv.options import Options
from fpconv.quant.encode import WeightEncoder
from fpconv.report.progress import Progress
from fpconv.report.text import figure
from fpconv.storage.jsonfile import DTYPE_KEYS
from fpconv.storage.transaction import remove

_CHANCE = 1.02  # times plain rounding's KL. Calibration that is no worse has done no harm.


@contextmanager
def open_session(
    saved: SavedModel, text: str | None, folder: Path, options: Options
) -> Iterator["Session"]:
    """Open a model to calibrate it in `folder`. Raise InputError if it cannot be."""
    # Only a model that was made for bfloat16 is sure to run in it.
    is_bfloat16 = any(saved.config.get(key) == BFLOAT16.name for key in DTYPE_KEYS)
    dtype = torch.bfloat16 if is_bfloat16 and is_native(torch.bfloat16) else torch.float32
    try:
        with open_layerwise(saved, dtype) as model:
            yield Session(model, text, folder, options)
    except NotLayerwiseError as error:
        raise InputError(f"{error}, so it cannot be calibrated; {options.uncalibrated}") from error
    except (RunError, RuntimeError) as error:  # torch's own kind
        raise InputError(
            f"{saved.label}: it failed while being calibrated ({first_line(error)}); "
            f"{options.uncalibrated}"
        ) from error


class Session:
    """An open model, and its text. `text` is the user's, if there is one."""

    def __init__(
        self, model: LayerwiseModel, text: str | None, folder: Path, options: Options
    ) -> None:
        self._model, self._folder, self._options = model, folder, options
        self._progress, probes = Progress.of(options.progress), options.fit is not None
        if model.loaded.missing:
            raise InputError(
                f"{model.saved.label}: its files lack {min(model.loaded.missing)}, so it cannot "
                f"be calibrated; {options.uncalibrated}"
            )
        if text is None:
            kept, seed = folder / "text.npy", options.seed or 0
            self._samples: Samples = write_text(model, kept, seed, self._progress, probes=probes)
        else:
            self._pin_text(text)
            self._samples = cut_text(model, text, str(options.calibrate_on), probes=probes)
        self.resumed = 0  # layers that an earlier run had done

    def _pin_text(self, text: str) -> None:
        path, digest = self._folder / "text.sha256", sha256(text.encode()).hexdigest()
        if path.exists() and path.read_text() != digest:
            raise OutputError(
                f"{self._options.calibrate_on}: cannot resume, as it changed since the interrupted "
                "cast; leave out --resume to start over"
            )
        path.write_text(digest)

    def calibrate(
        self, encoders: Sequence[WeightEncoder], changeable: Collection[str]
    ) -> Calibration:
        """Stage codes for each encoder. Only tensors named in `changeable` may be folded."""
        model, samples, found = self._model, self._samples, Sensitivities()
        if samples.probes:
            found = measure_sensitivities(model, samples.probes, self._progress)
        store, search = Store(self._folder), self._options.scale_search
        calibrator = Calibrator(model, encoders, store, changeable, search, found)
        calibration = calibrator.run(samples, self._progress)
        self.resumed = calibrator.resumed
        return calibration

    def judge(
        self, encoders: Sequence[WeightEncoder], calibration: Calibration
    ) -> CalibrationReport:
        """Report on the encoders that are to be used. Raise InputError if calibration did harm."""
        samples, label = self._samples, self._model.saved.label
        before, after = compare_roundings(
            self._model, encoders, calibration, samples.held_out, self._progress
        )
        if before.kl is None or after.kl is None:
            raise InputError(f"{label}: its predictions are not finite; `fpconv check` shows where")
        if after.kl > before.kl * _CHANCE + 1e-6:
            remove(self._folder)  # there is nothing to resume
            raise InputError(
                f"{label}: calibration raised its KL divergence from {figure(before.kl)} to "
                f"{figure(after.kl)}; give other text with --calibrate-on, or "
                f"{self._options.uncalibrated}"
            )
        plain, total = {}, sum(map(count_matrices, encoders))
        for encoder in encoders:
            name, count = encoder.tensor.name, count_matrices(encoder)
            outcome = calibration.outcomes.get((name, encoder.scheme.name))
            for number, why in enumerate(outcome.why_plain if outcome else [UNREACHED] * count):
                if why:
                    total -= 1
                    expert = number * encoder.tensor.shape[0] // count
                    plain[f"{name}[{expert}]" if encoder.stack else name] = why
        return CalibrationReport(
            samples.description,
            sum(map(torch.numel, samples.calibration)),
            samples.held_out_description,
            sum(map(torch.numel, samples.held_out)),
            before,
            after,
            total,
            plain,
            sorted(calibration.folds),
        )
