"""A report that a release wrote reads back with the same values."""

import json
from pathlib import Path

from bulwarq.auditing import Audit

STORED = Path(__file__).with_name("format-1.json").read_text("utf-8")


def assert_holds(new, old):
    """Later formats may add keys, and have turned a theft finding's text into a record."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert (new["meaning"] if isinstance(new, dict) else new) == old


def test_every_value_of_format_1_is_kept_and_the_page_can_be_drawn_again(tmp_path):
    audit, old = Audit.model_validate_json(STORED), json.loads(STORED)
    assert old.pop("format") == 1
    assert_holds(json.loads(audit.model_dump_json()), old)
    assert (audit.model.kind, audit.before.model.kind) == ("stiq", "fourier")
    assert "In part." in audit.save(tmp_path).read_text("utf-8")
