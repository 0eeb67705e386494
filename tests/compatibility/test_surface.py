import json

from tests.compatibility.surface import RECORD, surface


def test_the_public_surface_is_the_recorded_one():
    """Programs rely on every recorded name. Add to the record deliberately; never remove or change a line."""
    assert surface() == json.loads(RECORD.read_text())
