"""What `make test` says of the GPU record."""

import json

import pytest

from benchmarks import record

ALL = {step: {"passed": True} for step in record.STEPS}


def without(name):
    return {step: result for step, result in ALL.items() if step != name}


@pytest.mark.parametrize(
    ("name", "content", "good", "ending"),
    [
        ("gpu-tests-cu13.json", ALL, True, "matches the sources"),
        ("gpu-tests-cu13.json", ALL | {"sources": "old"}, False, "it is of old, not new"),
        ("gpu-tests-cu13.json", ALL | {"demo": {"passed": False}}, False, "but demo FAILED"),
        ("gpu-tests-cu13.json", without("tests"), False, "not run: tests"),
        ("gpu-tests-cu12.json", without("tutorial"), True, "not run: tutorial"),
        ("speed.json", {}, True, "matches the sources"),
    ],
)
def test_the_verdict(tmp_path, monkeypatch, name, content, good, ending):
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    monkeypatch.setattr(record, "source_hash", lambda: "new")
    (tmp_path / name).write_text(json.dumps({"sources": "new"} | content))
    found, text = record.verdict(name)
    assert found == good and text.endswith(ending)
