"""Every stored file is read whole, or refused with its name and the cause."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuda_kernels as ck
from cuda_kernels.author import benching, replays
from cuda_kernels.build import pack, workload
from cuda_kernels.core import formats
from cuda_kernels.core.units import Binary
from cuda_kernels.dispatch import exported, tuning

pytestmark = pytest.mark.one_major
# A file of each format as it was released. They are never rewritten: a new version adds its own.
STORED = Path(__file__).with_name("stored")
READERS = {
    "1.pack": (pack.FORMAT, pack.manifest),
    "1.kernel": (exported.FORMAT, lambda path: ck.load(path).manifest),
    "2.kernel": (exported.FORMAT, lambda path: ck.load(path).manifest),
    "1.replay": (replays.FORMAT, lambda path: replays.read(path)[0]),
    "1.tuning": (tuning.FORMAT, tuning.FORMAT.read),
    "1.workload": (workload.FORMAT, lambda path: list(workload.read(path))),
    "1.benchmark": (benching.FORMAT, benching.FORMAT.read),
}
every_format = pytest.mark.parametrize("name", READERS)


def rewritten(name, folder, change):
    """Copy a stored file, with `change` made to its JSON."""
    source, path = STORED / name, folder / name
    if not zipfile.is_zipfile(source):
        path.write_text(json.dumps(change(json.loads(source.read_text()))))
        return path
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            data = old.read(member)
            new.writestr(
                member, json.dumps(change(json.loads(data))) if member == formats.MANIFEST else data
            )
    return path


def test_the_stored_files_open_whole():
    read = {name: reader(STORED / name) for name, (_, reader) in READERS.items()}
    ((unit, arch),) = read["1.workload"]
    assert (unit.kernels, arch, read["1.pack"].archs) == (("k<2>",), "sm_80", ("sm_80",))
    assert pack.read(STORED / "1.pack", unit, arch).cubin.startswith(b"\x7fELF")
    assert [each.multiple for each in read["1.kernel"].arguments] == [16, 16, 16, 1, 1]
    assert ck.load(STORED / "1.kernel").cuda == read["2.kernel"].cuda == 13
    assert Binary.load("1", (STORED / "1.ckbin").read_bytes()).registers.keys() == {"k<2>"}
    assert read["1.tuning"].entries[0].tuning == {"packs": 2}
    assert read["1.benchmark"].results[0].time.microseconds == 2.5
    _, trial = replays.read(STORED / "1.replay")
    assert trial.values["x"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert trial.setup.layouts["x"].strides == (-12, -4) and trial.setup.regime == "general"


@every_format
def test_too_new_too_large_or_of_another_kind(name, tmp_path, monkeypatch):
    kind, reader = READERS[name]
    for change, message in [
        ({"format": kind.version + 1}, "is too new"),
        ({"format": "1"}, "is damaged"),
        ({"kind": "other"}, f"is damaged, or no {kind.kind}"),
        ({"more": 1}, "is damaged: 'more' is not one of the keys"),
    ]:
        with pytest.raises(ck.FormatError, match=f"{tmp_path / name} {message}"):
            reader(rewritten(name, tmp_path, lambda content: content | change))  # noqa: B023
    small = replace(kind, limit=100)
    with pytest.raises(ck.FormatError, match=f"{name} is too large"):
        small.read_archive(STORED / name, ()) if zipfile.is_zipfile(STORED / name) else small.read(
            STORED / name
        )


@every_format
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_any_damaged_byte(name, tmp_path_factory, where, flip, cut):
    data, path = bytearray((STORED / name).read_bytes()), tmp_path_factory.getbasetemp() / name
    at = int(where * len(data))
    data[at] ^= flip
    path.write_bytes(data[: at + 1] if cut else data)
    try:
        read = READERS[name][1](path)
    except ck.FormatError as error:
        assert str(error).startswith(f"{path} is ")
    else:  # a zip has checksums, so only its padding can change unnoticed
        assert read == READERS[name][1](STORED / name) or not zipfile.is_zipfile(STORED / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": [1 << 40, 4]}, "no array of up to"),
        ({"shape": [2]}, "impossible layout"),
        ({"dtype": "object"}, "impossible layout"),
        ({"shape": [2, 4]}, "lacks the elements of x"),
    ],
)
def test_a_replay_file_cannot_ask_for_more_than_it_holds(tmp_path, change, message):
    def changed(content):
        content["setup"]["layouts"]["x"] |= change
        return content

    with pytest.raises(ck.FormatError, match=message):
        replays.read(rewritten("1.replay", tmp_path, changed))
