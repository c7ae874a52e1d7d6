"""Evidence for a verdict: the hum's phase over a whole recording, and its jump at each edit."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

from allm.baselines.enf.baseband import BASEBAND_RATE, ENF_SAMPLING_RATE, HARMONIC_ORDERS, compute_phasor
from allm.baselines.enf.extraction import CHUNK_SECONDS, MARGIN_SECONDS, demodulate_chunk, extract_tracks
from allm.baselines.enf.phase import FRAME_RATE, split_phase_frames
from allm.baselines.enf.plots import plot_phase, save_new_figure
from allm.baselines.enf.presence import detect_hum
from allm.detector import build_template_explanation
from allm.results import Result
from allm.utils.formatting import format_truncated_list

JUMP_COMPARISON_SECONDS = 1.0  # on each side of an edit
TREND_FRAME_SECONDS = 2
TREND_SECONDS = 15


class _PhaseTrack(NamedTuple):
    harmonic_hz: int  # the nominal frequency of the strongest harmonic
    phasors: np.ndarray  # at `FRAME_RATE`, with the grid's slow frequency drift removed


def explain_result(waveform: np.ndarray, result: Result, plot_directory: Path | None) -> dict[str, Any]:
    """Return the rationale and evidence for a scored `result`, and save a plot if `plot_directory` is given."""
    phase_track = _extract_phase_track(waveform, result.mains_hz)
    evidence = [_measure_phase_jump(phase_track, edit_seconds) for edit_seconds in result.edits]
    if evidence:
        jump_descriptions = [
            f"{entry['value']:+.0f} degrees at {edit_seconds:.1f} s"
            for entry, edit_seconds in zip(evidence, result.edits, strict=True)
        ]
        text = (
            f"The {result.mains_hz} Hz hum is discontinuous: the phase of its strongest harmonic, "
            f"{phase_track.harmonic_hz} Hz, jumps by {format_truncated_list(jump_descriptions)}. "
            "The edit type is inferred from the number of jumps"
        )
    else:
        text = (
            f"No phase jump in the {result.mains_hz} Hz hum is large enough to indicate an edit. An edit of a whole "
            "number of the hum's cycles can be undetectable, and synthetic speech is not looked for"
        )
    explanation = build_template_explanation(text, result, evidence)
    if plot_directory:
        file_name = Path(result.path or "audio").name
        title = _format_plot_title(file_name, result)
        figure = plot_phase(phase_track.phasors, phase_track.harmonic_hz, result.edits, title)
        explanation["plot"] = str(save_new_figure(figure, plot_directory, f"{Path(file_name).stem}.phase"))
    return explanation


def _extract_phase_track(waveform: np.ndarray, nominal_hz: int) -> _PhaseTrack:
    order = int(HARMONIC_ORDERS[detect_hum(waveform).snr_db.argmax()])
    chunks = []
    for chunk_start_seconds in range(0, len(waveform) // ENF_SAMPLING_RATE, CHUNK_SECONDS):
        start_seconds = max(0, chunk_start_seconds - MARGIN_SECONDS)
        end_seconds = chunk_start_seconds + CHUNK_SECONDS + MARGIN_SECONDS
        chunk = demodulate_chunk(waveform, start_seconds, end_seconds, nominal_hz, [order])[0, 0]
        margin_samples = (chunk_start_seconds - start_seconds) * BASEBAND_RATE
        chunks.append(chunk[margin_samples : margin_samples + CHUNK_SECONDS * BASEBAND_RATE])
    signal = np.concatenate(chunks)

    # A splice affects few short frames, so their running median follows the grid and preserves the phase jump.
    tracks = extract_tracks(waveform, nominal_hz, HARMONIC_ORDERS.tolist(), TREND_FRAME_SECONDS)
    trend_hz = gaussian_filter1d(median_filter(tracks.combined_hz - nominal_hz, TREND_SECONDS, mode="mirror"), 3)
    offsets_hz = np.interp(np.arange(len(signal)) / BASEBAND_RATE, tracks.time_seconds, trend_hz)
    drift_cycles = order * np.cumsum(offsets_hz) / BASEBAND_RATE
    detrended = signal * compute_phasor(-(drift_cycles % 1))
    return _PhaseTrack(order * nominal_hz, split_phase_frames(detrended).sum(-1))


def _measure_phase_jump(phase_track: _PhaseTrack, edit_seconds: float) -> dict[str, Any]:
    """Return one entry of `evidence`."""
    edit_frame = round(edit_seconds * FRAME_RATE)
    comparison_frames = round(JUMP_COMPARISON_SECONDS * FRAME_RATE)
    start_frame = max(0, edit_frame - comparison_frames)
    end_frame = min(len(phase_track.phasors), edit_frame + comparison_frames)
    phasor_before = phase_track.phasors[start_frame:edit_frame].sum()
    phasor_after = phase_track.phasors[edit_frame:end_frame].sum()
    jump_degrees = np.angle(phasor_after * phasor_before.conj(), deg=True)
    return {
        "feature": f"phase_turn_degrees_at_{phase_track.harmonic_hz}_hz",
        "value": round(float(jump_degrees), 1),
        "start": start_frame / FRAME_RATE,
        "end": end_frame / FRAME_RATE,
    }


def _format_plot_title(file_name: str, result: Result) -> str:
    stream_names = [
        f"{key} {result.details[key]}" for key in ("track", "channel") if result.details.get(key) is not None
    ]
    source = ", ".join([file_name, *stream_names])
    summary = f"{result.tampering}, with each edit marked" if result.edits else "no edit found"
    return f"{source}: {summary}"
