"""Programs that follow a release's manual keep working.

These lists hold what the manual of 0.2.0 shows. Add to them at a release, and never remove.
"""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fpconv
from tests.onnx.graphs import perceptron
from tests.rescaling.planted import language_model

FIXTURE = Path(__file__).parents[2] / "fixtures/tiny.safetensors"

ROUNDING = "rounding saturate flush_subnormals"
KERNEL = f"{ROUNDING} seed backend threads rule keep keep_on fail_on"
ONNX = "inputs tolerance verify convert_io rescale weights_only engine keep_op all"
# Those before the star may also be given by position.
PARAMETERS = {
    "cast": f"x to out * {KERNEL}",
    "cast_with_stats": f"x to out * {KERNEL}",
    "cast_file": f"""src dst to * {KERNEL} {ONNX} force dry_run drop from_ key container variant
        max_shard_size layout scale_search resume scheduler executor html check prompt progress""",
    "save": "tensors path to * metadata force rule keep",
    "load": "path * from_ key",
    "stats": "src to * select drop sort fail_on from_ key html force backend threads progress",
    "diff": "a b * tolerance drop from_a from_b key_a key_b backend threads progress",
    "check": "module inputs to * other prompt tolerance html force progress",
    "rescale": "module inputs to * tolerance",
    "inspect": f"value format * {ROUNDING} from_ big_endian index steps",
    "get_format": "name *",
    "to_numpy": "tensor dtype *",
    "to_torch": "array *",
    "numpy_support": "dtype *",
    "onnx.cast_model": f"model to * {KERNEL} {ONNX}",
}

OUTPUT = "--json --quiet -q --verbose -v"
MODES = "--rounding= --saturate --no-saturate --flush-subnormals"
# Those that end in = take a value.
FLAGS = {
    "cast": f"""{OUTPUT} {MODES} --to= --output= -o= --force --dry-run --check --rescale --keep=
        --rule= --drop= --keep-on= --all --fail-on= --tolerance= --container= --max-shard-size=
        --variant= --from= --key= --layout= --no-scale-search --prompt= --inputs= --no-verify
        --convert-io --keep-op= --weights-only --engine= --seed= --html= --resume --scheduler=
        --backend= --threads=""",
    "check": f"{OUTPUT} --to= --prompt= --inputs= --tolerance= --html= --force",
    "stats": f"""{OUTPUT} --to= --select= --sort= --top= --drop= --fail-on= --from= --key= --html=
        --force --backend= --threads=""",
    "diff": f"{OUTPUT} --tolerance= --drop= --from-a= --from-b= --key-a= --key-b= --backend=",
    "inspect": f"""{MODES} --format= -f= --to= --from= --big-endian --steps --list --json
        --interactive -i""",
    "formats": "--json",
}

STATS = "elements nan inf overflow underflow subnormal inexact max_abs max_abs_error relative_error"
FIGURES = "parameters bytes elements nan inf zeros max_abs min max mean std"
DIFFERENCE = """elements different new_nan new_inf incomparable max_abs_error relative_error
    is_rounding"""
FACTS = """input format bits sign exponent mantissa exact shortest hex_float rounded tie overflow
    underflow error relative_error ulp_error ulp previous next quiet payload reading steps"""
FINDINGS = "schema warnings gates unread"

ATTRIBUTES = {
    "cast": "source output outputs target totals tensors warnings bytes_in bytes_out",
    "cast.tensors.0": "name shape source target kept stats",
    "cast.totals": f"{STATS} to_dict",
    "stats": "advice warnings",
    "diff": "is_rounding only_in_a only_in_b warnings",
    "check": "ok failure enforce",
    "rescale": "shifts warnings",
    "inspect": f"{FACTS} class_ from_",
    "steps.steps.0": "unrounded result",
    "format": """name bits exponent_bits mantissa_bits bias max smallest_normal smallest_subnormal
        eps""",
}
JSON_KEYS = {
    "cast": f"{FINDINGS} source output target totals tensors dropped",
    "cast.gates.0": "gate passed tensors cause",
    "cast.totals": f"{STATS} bytes_in bytes_out",
    "cast.tensors.0": f"{STATS} name shape from to kept",
    "stats": f"{FINDINGS} source advice totals exponents tensors",
    "stats.totals": f"{FIGURES} tensors formats as",
    "stats.totals.formats.float32": "tensors parameters bytes",
    "stats.totals.as.float16": f"{STATS} spread_error bytes",
    "stats.tensors.0": f"{FIGURES} name shape from first_nan first_inf as",
    "diff": f"{FINDINGS} a b is_rounding totals only_in_a only_in_b tensors",
    "diff.totals": DIFFERENCE,
    "diff.tensors.0": f"{DIFFERENCE} name shape_a shape_b format_a format_b mismatch",
    "check": "schema ok failure advice suggested_command warnings models",
    "check.models.0": """name architecture sample ok problem reference format kept_in_float32
        outputs first_overflow harmless_overflows layers as_loaded onnx""",
    "check.models.0.outputs.0": """name ok allowed_error allowed_kl relative_error not_finite
        top1_agreement kl_divergence bfloat16""",
    "check.models.0.layers.0": "name type peak target_peak finite relative_error",
    "onnx.graphs.0": """file target engine nodes nodes_converted weights weights_converted
        casts_added converted_io kept kept_weights verified unverified inputs tolerance runs outputs
        input_shapes branches parts as_logits peaks constants scaled_norms shifts rescale_may_help
        loads_on_cpu""",
    "onnx.graphs.0.kept.0": "name op why",
    "onnx.graphs.0.outputs.0": "name relative_error ok",
    "inspect": f"{FACTS.removesuffix(' steps')} class from",
    "steps.steps.0": "input unrounded",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    language_model("llama").save_pretrained(folder)
    cast = fpconv.cast_file(FIXTURE, to="bf16", dry_run=True, fail_on="nan", drop="head.*")
    return {
        "cast": cast,
        "stats": fpconv.stats(FIXTURE),
        "diff": fpconv.diff(FIXTURE, FIXTURE),
        "check": fpconv.check(folder, to="fp16"),
        "rescale": fpconv.rescale(torch.nn.Linear(2, 2), torch.ones(1, 2), to="fp16"),
        "onnx": fpconv.onnx.cast_model(perceptron(), "fp16", keep_op="Relu")[1],
        "inspect": fpconv.inspect("00 3c", "bf16", from_="fp16"),
        "steps": fpconv.inspect("2048 + 1", "fp16", steps=True),
        "format": fpconv.get_format("fp16"),
    }


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    signature = inspect.signature(reduce(getattr, name.split("."), fpconv))
    positional, keywords = (part.split() for part in PARAMETERS[name].split("*"))
    bound = signature.bind(*positional, **{keyword: keyword for keyword in keywords})
    assert dict(bound.arguments) == {given: given for given in (*positional, *keywords)}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    today = {
        flag + "=" * (not getattr(option, "is_flag", False))
        for option in import_module(f"fpconv.cli.{command}").command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    assert set(FLAGS[command].split()) - today == set()


def test_attributes_and_json_keys(results):
    def follow(node, path, get):
        return reduce(lambda at, key: at[int(key)] if key.isdigit() else get(at, key), path, node)

    missing = []
    for place, names in ATTRIBUTES.items():
        first, *path = place.split(".")
        found = follow(results[first], path, getattr)
        missing += [f"{place}.{name}" for name in names.split() if not hasattr(found, name)]
    for place, keys in JSON_KEYS.items():
        first, *path = place.split(".")
        document = json.loads(json.dumps(results[first].to_dict(), allow_nan=False))
        assert document.get("schema", 1) == 1
        found = follow(document, path, dict.__getitem__)
        missing += [f"{place}[{key!r}]" for key in keys.split() if key not in found]
    assert missing == []
    classes = {"cast": "Report", "stats": "StatsReport", "diff": "DiffReport"}
    classes |= {"check": "CheckReport", "rescale": "RescaleReport", "inspect": "Inspection"}
    assert all(isinstance(results[key], getattr(fpconv, name)) for key, name in classes.items())
    assert isinstance(results["cast"].tensors[0], fpconv.TensorReport)
    assert isinstance(results["cast"].totals, fpconv.Stats)


def test_errors_and_exit_codes(run, here):
    cast = ("cast", FIXTURE, "--dry-run", "--to")
    outcomes = [
        run(*cast, "bf16"),
        run("cast", "missing.safetensors", "--to", "bf16"),
        run(*cast, "no-such-format"),
        run(*cast, "fp16", "--fail-on", "overflow"),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 1, 2, 3]
    for name in ("UsageError", "InputError", "OutputError", "MissingExtraError", "GateError"):
        assert issubclass(getattr(fpconv, name), fpconv.Error)
    assert issubclass(fpconv.UsageError, ValueError)
    assert issubclass(fpconv.MissingExtraError, ImportError)
