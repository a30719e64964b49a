"""The docstrings of the estimators."""

import ast
import doctest
import inspect
import re

import pytest

import bayescate as bc

NAMES = [
    "bart",
    "xbart",
    "bcf",
    "xbcf",
    "bart_rdd",
    "barddt",
    "s_bart_rdd",
    "t_bart_rdd",
    "bcf_rdd",
    "spline_rdd",
    "aipw",
    "s_learner",
    "t_learner",
    "x_learner",
    "r_learner",
    "dr_learner",
    "causal_tree",
    "causal_forest",
    "local_polynomial",
]
parametrize_functions = pytest.mark.parametrize("name", [*NAMES, "elicit_bandwidth"])


@parametrize_functions
def test_each_parameter_is_documented_with_its_default(name):
    function = getattr(bc, name)
    types = dict(re.findall(r"^(\w+) : (.*)$", inspect.getdoc(function), re.MULTILINE))
    parameters = inspect.signature(function).parameters
    assert list(types) == list(parameters)
    for parameter in parameters.values():
        documented = types[parameter.name]
        assert documented.endswith(", optional") == (parameter.default is None)
        if parameter.default not in (None, inspect.Parameter.empty):
            assert ast.literal_eval(documented.partition(", default ")[2]) == parameter.default


@parametrize_functions
def test_source_holds_the_signature_and_the_docstring(name):
    function = getattr(bc, name)
    (definition,) = ast.parse(inspect.getsource(function)).body
    assert definition.name == name
    arguments = [each.arg for each in definition.args.args + definition.args.kwonlyargs]
    assert arguments == list(inspect.signature(function).parameters)
    headings = re.findall(r"^(\w+)\n-+$", ast.get_docstring(definition), re.MULTILINE)
    assert headings == ["Parameters", "Returns", "References", "Examples"]


@pytest.mark.parametrize("name", NAMES)
def test_example_passes_valid_arguments(name, monkeypatch):
    """The example runs up to its fit, which is only prepared: compiling all would take minutes."""
    examples = doctest.DocTestParser().get_examples(getattr(bc, name).__doc__)
    monkeypatch.setattr(bc, name, getattr(bc, name).prepare)
    namespace = {}
    exec("".join(example.source for example in examples[:-1]), namespace)
    assert isinstance(namespace["fit"], bc.models.Prepared)
