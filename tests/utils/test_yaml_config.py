import pytest

from allm import AllmError
from allm.utils.yaml_config import load_yaml

EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{depth + 1}: &a{depth + 1} [*a{depth}, *a{depth}]\n" for depth in range(60)
)


def load_yaml_text(directory, text, encoding="utf-8"):
    path = directory / "config.yaml"
    path.write_bytes(text.encode(encoding))
    return load_yaml(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_yaml_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    text = "data: 'C:\\new\\é'\r\nuser: |\r\n  one\r\n  two\r\n"
    assert load_yaml_text(tmp_path, text, encoding) == {"data": "C:\\new\\é", "user": "one\ntwo\n"}


def test_load_yaml_parses_only_decimal_numbers(tmp_path):
    values = load_yaml_text(tmp_path, "a: [1e-4, 2_000, -.5, 0, 010, 1:30, 2027-01-02, 0x10]")["a"]
    assert values == [1e-4, 2000, -0.5, 0, "010", "1:30", "2027-01-02", "0x10"]


def test_load_yaml_supports_aliases_and_merge_keys(tmp_path):
    assert load_yaml_text(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a: 1\nb:\n\tc: 2", "line 3: .*spaces to indent"),
        ('a: 1\nb: "C:\\data"', "line 2: .*Windows path"),
        ('a: "C:\\0"', "line 1: .*no character"),
        ("a: {b: 1, b: 2}", "sets b twice"),
        ("a: &a [*a]", "too large"),
        (EXPONENTIAL_ALIASES, "too large"),
        ("a: " + "[" * 999, "recursion"),
        ("a: !!bool maybe", "Cannot read"),
        ("a: !!python/name:print", "constructor"),
        ("#" * 2**21, "1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_load_yaml_reports_cause_of_invalid_file(tmp_path, text, expected_message):
    with pytest.raises(AllmError, match=expected_message):
        load_yaml_text(tmp_path, text)
