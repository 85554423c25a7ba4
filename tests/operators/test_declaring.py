import platform

import numpy as np
import pytest

from tests.operators.support import (
    F32,
    ONE_NODE,
    X,
    assert_doubles,
    computing,
    declare,
    double,
    errors,
    in_child,
    load,
    model,
    options_with,
    run,
    session,
)
from workbench import operators
from workbench.operators import on_host, operator, optional, variadic


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: operator("", "Op", inputs=[], outputs=[F32]), ValueError, "domain"),
        (lambda: operator("ai.onnx", "Op", inputs=[], outputs=[F32]), ValueError, "your own"),
        (lambda: operator("test", "O\0p", inputs=[], outputs=[F32]), ValueError, "name must be printable"),
        (lambda: operator("test", 5, inputs=[], outputs=[F32]), TypeError, "name must be a string"),
        (lambda: computing(double, F32), TypeError, "inputs must be a list"),
        (lambda: computing(double, [str]), TypeError, r"inputs\[0\] must be one of"),
        (lambda: computing(double, [None]), TypeError, r"inputs\[0\] must be one of"),
        (lambda: computing(double, [F32], [np.complex64]), TypeError, r"outputs\[0\]"),
        (lambda: computing(double, [F32], []), ValueError, "at least one"),
        (lambda: computing(double, [variadic(F32), F32]), ValueError, "only the last"),
        (lambda: computing(double, [F32], ["any"]), ValueError, "exactly one input .* 0 are"),
        (lambda: computing(double, ["any", "any"], ["any"]), ValueError, "exactly one input .* 2 are"),
        (lambda: computing(double, [F32], [on_host(F32)]), ValueError, "only an input"),
        (lambda: computing(double, provider="rocm"), ValueError, "provider"),
        (lambda: computing(double, versions=(2, 1)), ValueError, "versions"),
        (lambda: computing(double, copy="yes"), TypeError, "copy"),
        (lambda: declare(None), TypeError, "decorates a function"),
        (lambda: declare(computing(double)), ValueError, "same inputs"),
        (lambda: declare(computing(double), [F32, F32]), ValueError, "differ only in"),
        (lambda: optional(variadic(F32)), ValueError, "only once"),
        (lambda: variadic(F32, at_least=-1), ValueError, "at_least"),
        (lambda: on_host(variadic(F32)), ValueError, "cannot be on_host"),
        (lambda: operators.register(None, computing(double)), TypeError, "SessionOptions"),
        (lambda: operators.register(options_with(), double), TypeError, "made with"),
        (lambda: operators.register(options_with()), TypeError, "made with"),
    ],
)
def test_bad_declarations_fail_in_python(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("system", "Darwin", "Darwin"), ("machine", "aarch64", "aarch64"), ("libc_ver", ("glibc", "2.17"), "glibc 2.17")],
)
def test_an_unknown_platform_is_refused_by_name(monkeypatch, name, value, message):
    monkeypatch.setattr(platform, name, lambda: value)
    with pytest.raises(RuntimeError, match=f"known to work only .* this is .*{message}"):
        options_with(computing(double))


def filling(value):
    return lambda context: context.output(0, context.input(0).shape).fill(value)


@in_child
def test_the_runtime_picks_among_overloads():
    options = options_with(computing(filling(1)), computing(filling(2), [np.int64], [np.int64]))
    assert run(load(ONE_NODE, options))[0] == 1
    assert run(load(ONE_NODE.replace("float", "int64"), options), np.arange(3))[0] == 2


@in_child
def test_both_providers_may_be_declared_on_any_runtime():
    assert_doubles(session(computing(double, provider=["cuda", "cpu"])))


@in_child
def test_a_cuda_only_operator_does_not_load_on_the_cpu():
    with pytest.raises(errors.NotImplemented):
        session(computing(double, provider="cuda"))


@pytest.mark.parametrize(
    "graph",
    [ONE_NODE.replace("float", "int32"), ONE_NODE.replace("Op(x)", "Op(x, x)"), ONE_NODE.replace("Op(x)", "Op()")],
)
@in_child
def test_a_wrong_input_type_or_count_does_not_load(graph):
    with pytest.raises((errors.InvalidGraph, errors.Fail)):
        session(computing(double), graph)


@in_child
def test_a_model_older_than_the_first_version_does_not_load():
    options = options_with(computing(double, versions=(2, 3)))
    assert_doubles(load(model(ONE_NODE, version=3), options))
    with pytest.raises((errors.Fail, errors.InvalidGraph)):
        load(model(ONE_NODE, version=1), options)


@in_child
def test_a_domain_registered_twice_is_merged():
    first = computing(double)
    options = options_with(first)
    operators.register(options, first, operator("test", "Other", inputs=[F32], outputs=[F32])(lambda node: double))
    loaded = load("(float[N] x) => (float[N] y) { a = test.Op(x) y = test.Other(a) }", options)
    np.testing.assert_array_equal(run(loaded), 4 * X)
    with pytest.raises(ValueError, match="new SessionOptions"):
        operators.register(options, computing(filling(0)))


@in_child
def test_redefining_an_operator_leaves_older_sessions_alone():
    sessions = [session(computing(filling(value))) for value in range(5)]
    assert [run(each)[0] for each in sessions] == list(range(5))
