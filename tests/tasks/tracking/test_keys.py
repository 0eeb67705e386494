from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from tasks.tracking.runs import key

parts = st.lists(st.text(max_size=90) | st.text("./:a2f", max_size=4), min_size=1, max_size=3)


@given(parts)
def test_mlflow_takes_any_text(texts):
    _validate_metric(key(*texts), 0.0, 0, 0)


def test_texts_that_look_alike_get_different_keys():
    alike = [
        ["a/b"],
        ["a", "b"],
        ["a:2f:b"],
        ["a_b"],
        ["a+b"],
        ["a", ""],
        ["a"],
        ["x" * 300 + "1"],
        ["x" * 300 + "2"],
    ]
    assert len({key(*texts) for texts in alike}) == len(alike)
    assert key("value", "Número 1-a", "f1") == "value/Número 1-a/f1"
