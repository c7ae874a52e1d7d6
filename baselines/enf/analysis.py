"""The analysis behind `allm enf`: a recording's frequency track, and its match with a recording of the mains."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from allm.audio import Audio
from allm.baselines.enf.baseband import ENF_SAMPLING_RATE, read_waveform
from allm.baselines.enf.extraction import DEFAULT_FRAME_SECONDS, FrequencyTracks, extract_tracks
from allm.baselines.enf.matching import find_best_match
from allm.baselines.enf.plots import create_unique_files, plot_tracks, write_figure
from allm.baselines.enf.presence import (
    MIN_DURATION_SECONDS,
    MIN_HUM_FRACTION,
    TOO_SHORT_REASON,
    EnfPresence,
    detect_hum,
)
from allm.errors import AllmError, AudioError
from allm.utils.atomic import remove_on_failure, wrap_write_errors

MIN_MATCH_FRAMES = 10
UNRELIABLE_MATCH_WARNING = "This match may be spurious: it is weak, short, or nearly equaled at another offset."


def analyze_recording(
    path: str,
    output_directory: Path,
    reference_path: str | None = None,
    orders: Collection[int] | None = None,
    frame_seconds: int = DEFAULT_FRAME_SECONDS,
    denoising_stages: Collection[str] = (),
) -> dict[str, Any]:
    """Extract a recording's frequency track, write it as CSV and PNG files, and return a summary.

    Args:
        path: An audio or video file.
        output_directory: Where the two files are created. Existing files are never overwritten.
        reference_path: A recording of the mains in which to locate the track.
        orders: The harmonics to use. The default is all that are detected.
        frame_seconds: The length of the analysis window. It is limited to half the recording.
        denoising_stages: A subset of `DENOISING_STAGES`.

    Returns:
        The object that `allm enf --json` prints.

    Raises:
        AllmError: If a recording is unreadable, too short or without hum, or if their nominal frequencies differ.
    """
    waveform, presence = _load_recording(path)
    nominal_hz = presence.nominal_hz
    frame_seconds = min(frame_seconds, len(waveform) // ENF_SAMPLING_RATE // 2)
    selected_orders = sorted(set(orders or presence.detected_orders))
    tracks = extract_tracks(waveform, nominal_hz, selected_orders, frame_seconds, denoising_stages)
    summary: dict[str, Any] = {
        "path": path,
        "mains_hz": nominal_hz,
        "hum_share": presence.hum_fraction,
        "snr_db": {order: round(float(presence.snr_db[order - 1]), 1) for order in presence.detected_orders},
        "mean_hz": float(tracks.combined_hz.mean()),
        "frame_seconds": frame_seconds,
        "warnings": [],
    }

    aligned_reference_hz = None
    if reference_path:
        reference_waveform, reference_presence = _load_recording(reference_path)
        if reference_presence.nominal_hz != nominal_hz:
            raise AllmError(
                f"{path} has {nominal_hz} Hz hum, but --reference has {reference_presence.nominal_hz} Hz hum. "
                "Use a reference from the same grid."
            )
        shorter_seconds = min(len(waveform), len(reference_waveform)) / ENF_SAMPLING_RATE
        if shorter_seconds < frame_seconds + MIN_MATCH_FRAMES:
            raise AllmError(
                f"Matching needs at least {frame_seconds + MIN_MATCH_FRAMES} s of each recording, "
                f"but the shorter one has {shorter_seconds:g} s."
            )
        reference_orders = reference_presence.detected_orders
        reference_hz = extract_tracks(reference_waveform, nominal_hz, reference_orders, frame_seconds).combined_hz
        match = find_best_match(tracks.combined_hz, reference_hz)
        aligned_reference_hz = match.align_reference(tracks.combined_hz, reference_hz)
        summary["offset_seconds"] = match.offset_frames
        summary["cc"] = match.correlation
        summary["nm"] = match.misalignment
        summary["rival_cc"] = match.runner_up_correlation
        if not match.is_reliable(shorter_seconds):
            summary["warnings"].append(UNRELIABLE_MATCH_WARNING)

    figure = plot_tracks(tracks, aligned_reference_hz, f"Mains frequency in {Path(path).name}")
    csv_path, plot_path = create_unique_files(output_directory, f"{Path(path).stem}.enf", ".csv", ".png")
    with wrap_write_errors(output_directory), remove_on_failure(csv_path, plot_path):
        csv_path.write_text(_format_csv(tracks, aligned_reference_hz), "utf-8")
        write_figure(figure, plot_path)
    return summary | {"csv": str(csv_path), "plot": str(plot_path)}


def _load_recording(path: str) -> tuple[np.ndarray, EnfPresence]:
    try:
        waveform = read_waveform(Audio.of(path))
    except AudioError as error:
        raise AllmError(f"{path}: {error}.") from error
    if len(waveform) < MIN_DURATION_SECONDS * ENF_SAMPLING_RATE:
        raise AllmError(f"{path}: {TOO_SHORT_REASON}.")
    presence = detect_hum(waveform)
    if not presence.has_hum:
        raise AllmError(
            f"{path}: no hum: 50 or 60 Hz mains hum was detected in {presence.hum_fraction:.0%} of the recording, "
            f"and tracking needs {MIN_HUM_FRACTION:.0%}."
        )
    return waveform, presence


def _format_csv(tracks: FrequencyTracks, reference_hz: np.ndarray | None) -> str:
    columns = {"seconds": tracks.time_seconds, "hz": tracks.combined_hz}
    for order, track_hz in tracks.hz_by_order.items():
        columns[f"hz_from_harmonic_{order}"] = track_hz
    if reference_hz is not None:
        columns["reference_hz"] = reference_hz
    lines = [",".join(columns)]
    for row in np.stack(list(columns.values()), 1):
        lines.append(",".join("" if np.isnan(value) else f"{value:.7g}" for value in row))
    return "\n".join(lines) + "\n"
