"""Casts a tiny model of each architecture to each scheme, and loads and runs it in transformers.

`python -m tests.quant.sweep [MODEL_TYPE...]` writes what it finds to the table of limits,
fpconv/quant/architectures.json. Run it after a release of transformers, vLLM or SGLang.
"""

import json
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

import fpconv
from fpconv.core.schemes import SCHEMES
from fpconv.quant import runtimes
from tests.quant import servers
from tests.quant.architectures import MODEL_TYPES, build, sample_inputs

RIGHT, REFUSED = "right", "refused"
# Besides each scheme: a layout that is not the first choice, and two schemes beside a dense layer.
DEEPSEEK = "deepseek"
CELLS = (*SCHEMES, DEEPSEEK, runtimes.MIXED)

_LAYOUTS = {"fp8": DEEPSEEK, "mxfp8": DEEPSEEK, "mxfp4": "gpt-oss"}  # by quant_method
# By the elements' bits, the relative error allowed in each weight and in the model's output. The
# first is the sharp one, as some random models amplify any error tenfold.
_WEIGHT_ERROR, _OUTPUT_ERROR = {8: 0.04, 4: 0.14}, {8: 0.35, 4: 0.9}


def distance(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-30))


class Subject:
    """A saved model, and what it gives when it is loaded as it is."""

    def __init__(self, model, folder, **saving):
        self.source, self.output = folder / "source", folder / "output"
        self.refusals = {}  # why each cell was refused
        model.save_pretrained(self.source, **saving)
        self.model_type = model.config.model_type
        self._class, self._inputs = type(model), sample_inputs(model)
        model, self._loading = self._load(self.source)
        self._weights, self._result = model.state_dict(), self._run(model, generate=False)

    def _load(self, folder):
        return self._class.from_pretrained(folder, output_loading_info=True)

    @torch.no_grad()
    def _run(self, model, generate=True):
        """Enter it as users do: neither way goes through the hooks of the top module first."""
        inputs = {
            k: v.to(model.dtype) if v.is_floating_point() else v for k, v in self._inputs.items()
        }
        if generate and model.can_generate():
            prompt = {name: inputs[name] for name in inputs if name != "decoder_input_ids"}
            model.generate(**prompt, max_new_tokens=2, do_sample=False)
        output = model.forward(**inputs)
        return output.get("text_embeds", output[0])

    def cast(self, scheme, **flags):
        shutil.rmtree(self.output, ignore_errors=True)
        return fpconv.cast_file(self.source, self.output, scheme, threads=1, **flags)

    def assert_works(self, bits):
        """transformers loads each weight of the output rightly with no options, and runs it."""
        model, loading = self._load(self.output)
        assert loading == self._loading, loading
        error = distance(self._run(model), self._result)
        assert error < _OUTPUT_ERROR[bits], f"the output's error is {error:.2f}"
        loaded = _with_stacked_experts(model.state_dict())
        for name, wanted in self._weights.items():
            error = distance(loaded[name], wanted)
            assert error < _WEIGHT_ERROR[bits], f"{name} has an error of {error:.2f}"

    def flags_of(self, cell):
        """Give the scheme and the flags of a cell."""
        if cell == DEEPSEEK:
            return "fp8-block", {"layout": DEEPSEEK}
        if cell != runtimes.MIXED:
            return cell, {}
        report = fpconv.cast_file(self.source, self.output, "mxfp4", dry_run=True, force=True)
        names = [t.name for t in report.tensors if t.target == "mxfp4" and "experts" not in t.name]
        flags = {"rule": f"{names[0]}=fp8-channel", "keep": names[-1]} if names else {}
        return "mxfp4", flags

    def judge(self, cell):
        """Return RIGHT, REFUSED, or what is wrong with the output."""
        try:
            scheme, flags = self.flags_of(cell)
            report = self.cast(scheme, **flags)
        except fpconv.Error as error:
            self.refusals[cell] = str(error).removeprefix(f"{self.source}: ")
            return REFUSED
        try:
            assert report.bytes_out < report.bytes_in
            self.assert_works(SCHEMES[scheme].element.bits)
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:150].partition("\n")[0]
        return RIGHT

    @property
    def settings(self):
        return json.loads((self.output / "config.json").read_text())["quantization_config"]


def _with_stacked_experts(weights):
    """transformers loads a scaled Llama 4 with a Linear for each projection of each expert."""
    first = "0.gate_proj.weight"
    for experts in [name.removesuffix(first) for name in weights if name.endswith(f"s.{first}")]:
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            rows = [[weights[f"{experts}{n}.{p}_proj.weight"] for p in parts] for n in range(2)]
            weights[experts + stack] = torch.stack([torch.cat(row).T for row in rows])
    return weights


def find_limits(subject, entry):
    """Judge each cell. A cast that goes wrong joins the table's entry, and is tried again."""
    verdicts = {}
    for cell in CELLS:
        while (verdict := subject.judge(cell)) not in (RIGHT, REFUSED):
            method = subject.settings["quant_method"]
            failing = entry.setdefault("fail", {}).setdefault(_LAYOUTS.get(method, method), [])
            name = "fp8-block" if cell == DEEPSEEK else cell
            print(f"{subject.model_type} is wrong in {cell}, as {method}: {verdict}")
            assert name not in failing, "the table did not make fpconv refuse it"
            failing.append(name)
        verdicts[cell] = verdict
    return verdicts


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    table, counts = runtimes.read_table(), Counter()
    served = {name: servers.architectures(name) for name in servers.VERSIONS}
    for model_type in model_types:
        model = build(model_type)
        classes = servers.class_names(model_type)
        runs = [runtimes.DEFAULT, *(name for name in served if classes & served[name])]
        entry = table[model_type] = {"runs": runs}
        with tempfile.TemporaryDirectory() as folder:
            subject = Subject(model, Path(folder))
            verdicts = find_limits(subject, entry)
        if subject.refusals:
            entry["refused"] = list(subject.refusals)
        if RIGHT not in verdicts.values() and "fail" not in entry:  # so nothing was learnt
            del table[model_type]
        counts.update(verdicts[name] for name in SCHEMES)
        print(model_type, flush=True)
        for cell, why in subject.refusals.items():
            print(f"  refused in {cell}: {why}")
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(table[name])}" for name in sorted(table))
    version = ".".join(transformers.__version__.split(".")[:2])
    runtimes.TABLE.write_text(
        f'{{"transformers": "{version}", "architectures": {{\n{lines}\n}}}}\n'
    )
    print(f"{counts[RIGHT]} of {counts.total()} casts to a scheme are right, and the rest refused")


if __name__ == "__main__":
    main(sys.argv[1:] or MODEL_TYPES)
