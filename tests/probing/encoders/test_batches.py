from itertools import accumulate, pairwise
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from probing.encoders.hf.preprocessing import Piece, Window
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

    for window in windows(text, SimpleNamespace(capacity=capacity, opening=[-1], closing=[-2])):
        assert len(window.tokens) <= capacity + 2
        assert (window.tokens[0], window.tokens[-1]) == (-1, -2)
        for piece in window.pieces:
            seen[piece.span - 100] += window.tokens[piece.start : piece.stop]
            assert piece.whole == len(range(*ranges[piece.span - 100]))

    assert list(seen.values()) == [list(range(*each)) for each in ranges]


def window(length, span=0):
    return Window([0] * length, [Piece(span, 0, length, length)])


@given(lengths=st.lists(st.integers(1, 150), max_size=80))
def test_batches_hold_every_input_within_both_limits(lengths):
    batches = pack([window(length, at) for at, length in enumerate(lengths)], 100, 5)

    assert sorted(each.pieces[0].span for batch in batches for each in batch) == list(range(len(lengths)))
    for batch in batches:
        padded = len(batch) * max(len(each.tokens) for each in batch)
        assert padded <= 100 or len(batch) == 1
        assert sum(len(each.tokens) for each in batch) >= padded - 5


def test_inputs_of_one_length_fill_their_batches():
    assert [len(batch) for batch in pack([window(10)] * 25, 100, 5)] == [10, 10, 5]
