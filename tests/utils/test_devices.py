import pytest
import torch
from support.tiny_models import synthesize_speech

import allm
from allm.utils.devices import resolve_device, resolve_dtype


@pytest.mark.parametrize(
    ("has_bfloat16", "max_isa", "expected"),
    [
        (True, "", torch.bfloat16),
        (True, "avx512_core_bf16", torch.bfloat16),
        (True, "AVX512_CORE_AMX", torch.bfloat16),
        (True, "AVX512_CORE_VNNI", torch.float32),
        (True, "avx2", torch.float32),
        (False, "", torch.float32),
    ],
)
def test_resolve_dtype_selects_bfloat16_only_if_native(monkeypatch, has_bfloat16, max_isa, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert resolve_dtype("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize("name", ["mps", "meta", "hpu", "gpu"])
def test_resolve_device_rejects_device_without_float64(name):
    with pytest.raises(allm.AllmError, match=f"Cannot use the device '{name}'"):
        resolve_device(name)


def test_bfloat16_model_loads_as_float32_without_native_support(run_cli, training_flags_factory, tmp_path, monkeypatch):
    directory = tmp_path / "model"
    assert run_cli("train", *training_flags_factory(directory, dtype="bfloat16", max_steps=2))[0] == 0
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    detector = allm.load(directory, device="cpu")
    assert {parameter.dtype for parameter in detector.model.parameters()} == {torch.float32}

    waveforms = [synthesize_speech(1, seed) for seed in range(3)]
    float32_scores = allm.load(directory, device="cpu", dtype="float32").score_windows(waveforms)
    bfloat16_scores = allm.load(directory, device="cpu", dtype="bfloat16").score_windows(waveforms)
    assert detector.score_windows(waveforms) == float32_scores != bfloat16_scores
