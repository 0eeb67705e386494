from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from probing.encoders.hf.batches import Window, pack, windows


@given(lengths=st.lists(st.integers(0, 12), max_size=60), capacity=st.integers(1, 40))
def test_windows_fit_and_give_each_word_its_own_sub_tokens_once(lengths, capacity):
    words = [[number] * length for number, length in enumerate(lengths)]
    seen = []
    for window in windows(words, 100, SimpleNamespace(capacity=capacity, opening=[-1], closing=[-2])):
        assert len(window.tokens) <= capacity + 2
        assert (window.tokens[0], window.tokens[-1]) == (-1, -2)
        for word, (start, stop) in enumerate(pairwise(window.bounds), window.first_word - 100):
            assert window.tokens[start:stop] == words[word][:capacity]
            seen.append(word)
    assert [word for word in seen if words[word]] == [word for word, pieces in enumerate(words) if pieces]


@given(lengths=st.lists(st.integers(1, 150), max_size=80))
def test_batches_hold_every_input_within_both_limits(lengths):
    batches = pack([Window([0] * length, at, [0, length]) for at, length in enumerate(lengths)], 100, 0.05)

    assert sorted(window.first_word for batch in batches for window in batch) == list(range(len(lengths)))
    for batch in batches:
        padded = len(batch) * max(len(window.tokens) for window in batch)
        assert padded <= 100 or len(batch) == 1
        assert sum(len(window.tokens) for window in batch) >= 0.95 * padded


def test_inputs_of_one_length_fill_their_batches():
    assert [len(batch) for batch in pack([Window([0] * 10, 0, [0, 10])] * 25, 100, 0.05)] == [10, 10, 5]
