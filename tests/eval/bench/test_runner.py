import pytest

from allm.errors import AllmError
from allm.eval.bench.runner import measure_python


def test_measure_python_excludes_parent_process_memory():
    small = measure_python("-c", "print(1)")
    large = measure_python("-c", "print(len(b'x' * 200_000_000))")
    assert small.peak_gb < 0.05
    assert 0.2 < large.peak_gb < 0.25
    assert large.result.strip() == "200000000"


def test_measure_python_reports_exit_code_and_stderr():
    with pytest.raises(AllmError, match="code 1: example failure"):
        measure_python("-c", "raise SystemExit('example failure')")
