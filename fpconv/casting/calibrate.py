"""`--calibrate` and `--fit`: the step of a cast that runs a language model to round it better."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from fpconv.casting.passes import plan_cast
from fpconv.casting.passes.budget import Budget, Formats
from fpconv.casting.passes.select import Selector
from fpconv.casting.plan import Measurements, Plan
from fpconv.casting.publish import Stage
from fpconv.casting.report import Report
from fpconv.core.errors import InputError, UsageError, counted, needs_extra
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.core.schemes import Scheme
from fpconv.inference.saved import find_models_of
from fpconv.inference.text import read_text
from fpconv.options import Options
from fpconv.quant.encode import WeightEncoder
from fpconv.storage.jsonfile import CONFIG


class Calibrating:
    """The calibration of one cast. Making it refuses all that can be, without running the model."""

    def __init__(self, plans: Sequence[Plan], options: Options) -> None:
        if len(plans) > 1:
            raise UsageError("calibration takes one model at a time; name one source")
        self._plan, self._options, model = plans[0], options, plans[0].model
        if not (model.folder and (model.folder.root / CONFIG).is_file()):
            raise InputError(
                f"{model.label}: only a language model's folder, with its {CONFIG}, can be "
                f"calibrated; name that, or {options.uncalibrated}"
            )
        self._saved = find_models_of(model)[0]
        self._text = read_text(options.calibrate_on) if options.calibrate_on else None
        self._budget = Budget(self._plan, options, self._replan) if options.fit else None
        encoders = self._budget.encoders.values() if self._budget else self._plan.encoders
        self._encoders = self._own(list(encoders))
        if not self._encoders:
            raise InputError(
                f"{model.label}: no weight is rounded anew, so there is nothing to calibrate; "
                f"cast the dense model, or {options.uncalibrated}"
            )

    def _replan(self, formats: Formats) -> Plan:
        plan = self._plan
        return plan_cast(plan.model, plan.destination, self._options, Measurements(formats=formats))

    def _own(self, encoders: list[WeightEncoder]) -> list[WeightEncoder]:
        """Leave out the weights that keep their codes, and those of a subfolder's model."""
        at_root = {t for own in self._plan.sets if not own.name.parent.name for t in own.tensors}
        return [encoder for encoder in encoders if encoder.rounds and encoder.tensor in at_root]

    def _list_changeable(self) -> set[str]:
        """Name the tensors whose channels may be scaled: not those that the user has pinned."""
        selector, sets = Selector(self._options), self._plan.sets
        tensors = sets[0].tensors if len(sets) == 1 else []  # or the sets would come to differ
        tied = {tensor.tied_to for tensor in tensors}
        return {
            tensor.local_name
            for tensor in tensors
            if tensor.dtype.format in (BFLOAT16, FLOAT16, FLOAT32)
            and isinstance(selector.asked(tensor), Scheme | None)
            and not (tensor.fixed or tensor.tied_to or tensor in tied)
        }

    def run(self, stage: Stage, report: Report) -> Measurements:
        """Stage the codes, and give what the plan needs to write them."""
        with needs_extra("calibrate", "calibration"):
            from fpconv.calibrate.api import open_session

        # The journal keeps what lies under `done` for --resume.
        folder, formats, fit = stage.root / "done" / ".calibration", Formats(), None
        folder.mkdir(parents=True, exist_ok=True)
        if stage.output:
            staged = sum(path.stat().st_size for path in folder.iterdir())
            codes = sum(part.size for e in self._encoders for part in e.parts(e.tensor))
            stage.output.check_space((self._options.fit or self._plan.size) + codes - staged)
        with ExitStack() as stack:
            for shard in (shard for weights in self._plan.sets for shard in weights.shards):
                stack.enter_context(shard.reading())
            with needs_extra("calibrate", "calibration"):
                opened = open_session(self._saved, self._text, folder, self._options)
                session = stack.enter_context(opened)
            calibration = session.calibrate(self._encoders, self._list_changeable())
            if self._budget:
                formats, fit = self._budget.choose(calibration)
            used = self._own(self._replan(formats).encoders) if formats else self._encoders
            report.calibration = replace(session.judge(used, calibration), fit=fit)
        if session.resumed:
            report.warnings.append(f"resumed with {counted(session.resumed, 'layer')} calibrated")
        return Measurements(formats=formats, calibration=calibration)
