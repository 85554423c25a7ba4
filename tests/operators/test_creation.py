import gc
import logging
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

from tests.operators.support import (
    F32,
    ONE_NODE,
    RELEASE,
    assert_doubles,
    declare,
    double,
    errors,
    in_child,
    model,
    onnx,
    run,
    session,
)
from workbench import operators
from workbench.operators import optional

ATTRIBUTES = {
    "rate": (float, 0.5),
    "count": (int, -(2**62)),
    "word": (str, "größe"),
    "nothing": (str, ""),
    "rates": (list[float], [0.25, 4.0]),
    "counts": (list[int], [1, 2**40]),
    "table": (np.ndarray, np.arange(6, dtype=np.int16).reshape(2, 3)),
    **({"words": (list[str], ["a", "", "bç"])} if RELEASE >= (1, 25) else {}),
}


def inspected(look, graph=ONE_NODE, inputs=(F32,), device="cpu"):
    """What `look(node)` gives during creation, once the session has gone."""
    seen = []
    session(declare(lambda node: seen.append(look(node)) or double, inputs, provider=device), graph, device)
    gc.collect()
    return seen[0]


def with_attributes():
    made = model(ONE_NODE)
    for name, (kind, value) in ATTRIBUTES.items():
        stored = onnx.numpy_helper.from_array(value) if kind is np.ndarray else value
        made.graph.node[0].attribute.append(onnx.helper.make_attribute(name, stored))
    made.graph.node[0].attribute.append(onnx.helper.make_attribute("none", [], attr_type=onnx.AttributeProto.INTS))
    return made


@in_child
def test_attributes_of_every_kind(device):
    def look(node):
        assert node.attribute("none", list[int]) == []
        return {name: node.attribute(name, kind) for name, (kind, _) in ATTRIBUTES.items()}

    found = inspected(look, with_attributes(), device=device)
    np.testing.assert_equal(found, {name: value for name, (_, value) in ATTRIBUTES.items()})
    assert found["table"].dtype == np.int16


@in_child
def test_a_default_covers_absence_but_not_a_wrong_type():
    def look(node):
        for name, (actual, _) in ATTRIBUTES.items():
            for kind in {kind for kind, _ in ATTRIBUTES.values()} - {actual}:
                with pytest.raises(TypeError, match=f"attribute '{name}' was asked for as"):
                    node.attribute(name, kind, default=None)
        with pytest.raises(ValueError, match="no attribute 'absent'"):
            node.attribute("absent", int)
        with pytest.raises(TypeError, match="kind must be"):
            node.attribute("rate", complex)
        return [node.attribute("absent", kind, default=7) for kind, _ in ATTRIBUTES.values()]

    assert set(inspected(look, with_attributes())) == {7}


@in_child
def test_names_and_descriptions():
    graph = '(float[2, N, ?] x, int64 s, float[] u) => (float[2, N, ?] y) { [mine] y = test.Op(x, "", s, u) }'
    node = inspected(lambda node: node, graph, [F32, optional(F32), np.int64, F32])
    x, omitted, scalar, unranked = node.inputs
    assert (node.name, node.device.name, omitted, node.outputs[0].name) == ("mine", "cpu", None, "y")
    assert (x.name, x.dtype, x.shape) == ("x", F32, (2, "N", None))
    assert (scalar.dtype, scalar.shape, unranked.shape) == (np.int64, () if RELEASE >= (1, 24) else None, None)


@in_child
def test_only_what_no_run_can_change_is_constant(device):
    graph = """(float[N] x, float[1] overridable = {3.0}) => (float[N] y) <float[2] fixed = {1.0, 2.0}>
        { y = test.Op(x, fixed, overridable) }"""

    def look(node):
        with pytest.raises(IndexError, match="input 4 is out of range"):
            node.constant(4)
        return [node.constant(index) for index in range(4)]

    x, fixed, overridable, omitted = inspected(look, graph, [F32, F32, F32, optional(F32)], device)
    assert x is overridable is omitted is None
    assert fixed.tolist() == [1, 2]


@in_child
def test_an_allocation_outlasts_its_session(device):
    def look(node):
        made = node.allocate((1000, 100), np.int32)
        made.fill(7)
        return made[1:]

    assert int(inspected(look, device=device).sum()) == 7 * 999 * 100


@in_child
def test_a_node_used_after_creation_raises():
    node = inspected(lambda node: node)
    for call in (lambda: node.attribute("a", int), lambda: node.constant(0)):
        with pytest.raises(RuntimeError, match="only during creation"):
            call()


@pytest.mark.parametrize("error", [KeyError("no such table"), SystemExit("no such table")], ids=repr)
@in_child
def test_an_exception_in_creation_fails_the_load(error):
    def create(node):
        raise error

    with pytest.raises((errors.RuntimeException, errors.Fail), match=f"'mine': {type(error).__name__}.*no such table"):
        session(declare(create))
    assert "raise error" in operators.last_traceback()


@in_child
def test_creation_must_return_a_function():
    with pytest.raises((errors.RuntimeException, errors.Fail), match=r"must return compute\(context\), got None"):
        session(declare(lambda node: None))


@in_child
def test_state_is_made_for_each_node_and_goes_with_the_session():
    states = []

    def create(node):
        def compute(context):
            double(context)

        states.append(weakref.ref(compute))
        return compute

    loaded = session(declare(create), "(float[N] x) => (float[N] y) { a = test.Op(x) y = test.Op(a) }")
    run(loaded)
    assert len(states) == 2
    loaded.set_providers(["CPUExecutionProvider"])
    assert [each() is None for each in states] == [True, True, False, False]
    del loaded
    assert not any(each() for each in states)


@in_child
def test_the_log_goes_to_standard_error_and_a_kept_logger_to_logging():
    kept, records = [], []

    def create(node):
        node.logger.warning("made 100%s")
        node.logger.info("too quiet")
        assert node.logger.level == 2

        def compute(context):
            kept.extend([node.logger, context.logger])
            context.logger.error("ran")
            double(context)

        return compute

    with tempfile.NamedTemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        assert_doubles(session(declare(create), log_severity_level=2))
        log = Path(file.name).read_text()
    assert "made 100%s" in log and "ran" in log and "test_creation.py" in log and "too quiet" not in log
    logging.getLogger("workbench.operators").addFilter(records.append)
    for logger in kept:
        logger.error("late")
    assert [each.getMessage() for each in records] == ["late", "late"]
