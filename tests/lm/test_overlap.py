"""Which launches of a recorded training step may run at the same time."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lm.reference import TEXT, make_model
from workbench import lm
from workbench._runtime import order, overlap

SPANS = st.tuples(st.integers(0, 12), st.integers(1, 4), st.booleans()).map(lambda s: (s[0], s[0] + s[1], s[2]))


def test_two_readers_of_one_array_do_not_wait_for_each_other():
    dependencies = overlap.Dependencies()
    launches = [(0, 8, True)], [(0, 8, False), (8, 16, True)], [(0, 8, False), (16, 24, True)], [(4, 5, True)]
    assert [dependencies.add(each) for each in launches] == [[], [0], [0], [2, 1]]


@given(st.lists(st.lists(SPANS, max_size=3), max_size=12))
def test_every_launch_follows_all_those_that_it_conflicts_with(launches):
    dependencies, earlier = overlap.Dependencies(), []

    def reached(direct):
        return set(direct).union(*(earlier[each] for each in direct))

    for number, spans in enumerate(launches):
        earlier.append(reached(dependencies.add(spans)))
        assert {each for each in range(number) if order.conflict(launches[each], spans)} <= earlier[number]
    assert reached(dependencies.add_last()) == set(range(len(launches)))


@pytest.mark.gpu
def test_overlapping_changes_no_bit(monkeypatch):
    def history():
        model = make_model("cuda", dtype="bfloat16", tie_word_embeddings=True, qk_norm=True, attention_bias=True)
        return lm.Trainer(model, TEXT, 20, 2, batch=32, context=128, dropout=0.1, accumulate=2).run()

    overlapped = history()
    monkeypatch.setattr(overlap, "by_memory", contextlib.nullcontext)
    assert overlapped.equals(history())
