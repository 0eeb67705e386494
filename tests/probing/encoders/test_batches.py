from itertools import accumulate, pairwise
from operator import attrgetter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from probing.encoders.hf.preprocessing import Piece, Window, windows_of
from probing.encoders.hf.runner import pack
from probing.encoders.hf.subtokens import Tokenised


@given(
    lengths=st.lists(st.integers(0, 12), max_size=60), capacity=st.integers(12, 40), joined=st.integers(1, 30)
)
def test_windows_fit_and_give_each_span_its_own_sub_tokens_once(lengths, capacity, joined):
    bounds = [0, *accumulate(lengths)]
    ranges = list(pairwise([*bounds[:-1:joined], bounds[-1]]))
    text = Tokenised(tokens=list(range(bounds[-1])), cuts=sorted(set(bounds)), ranges=ranges, first_span=100)
    seen = {span: [] for span in range(len(ranges))}

    for window in windows_of(text, SimpleNamespace(capacity=capacity, opening=[-1], closing=[-2])):
        assert len(window.content) <= capacity + 2
        assert (window.content[0], window.content[-1]) == (-1, -2)
        for piece in window.pieces:
            seen[piece.example - 100] += window.content[piece.start : piece.stop]
            assert piece.whole == len(range(*ranges[piece.example - 100]))

    assert list(seen.values()) == [list(range(*each)) for each in ranges]


LENGTH = attrgetter("length")


def window(length, span=0):
    return Window([0] * length, length, [Piece(span, 0, length, length)])


@given(lengths=st.lists(st.integers(1, 150), max_size=80))
def test_batches_hold_every_input_within_both_limits(lengths):
    batches = pack([window(length, at) for at, length in enumerate(lengths)], LENGTH, 100, 5)

    assert sorted(each.pieces[0].example for batch in batches for each in batch) == list(range(len(lengths)))
    for batch in batches:
        padded = len(batch) * max(each.length for each in batch)
        assert padded <= 100 or len(batch) == 1
        assert sum(each.length for each in batch) >= padded - 5


def test_inputs_of_one_length_fill_their_batches():
    assert [len(batch) for batch in pack([window(10)] * 25, LENGTH, 100, 5)] == [10, 10, 5]
