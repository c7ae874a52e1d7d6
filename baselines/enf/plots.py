"""Plots of the hum's frequency and phase, saved without overwriting existing files."""

import os
import warnings
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from allm.baselines.enf.extraction import FrequencyTracks
from allm.baselines.enf.phase import FRAME_RATE
from allm.utils.atomic import remove_on_failure
from allm.utils.error_handling import wrap_errors

RECORDING_COLOR = "#1f4e79"
EDIT_COLOR = "#c0392b"
REFERENCE_COLOR = "#e08e0b"
MAX_STEM_LENGTH = 100  # leaves room for the suffixes within the file system's limit
MAX_ZOOM_PANELS = 4
ZOOM_MIN_DURATION_SECONDS = 60
ZOOM_RADIUS_SECONDS = 4
WRITE_ERROR_HINT = "Choose another directory."


def plot_tracks(tracks: FrequencyTracks, reference_hz: np.ndarray | None, title: str) -> Figure:
    """Plot the combined frequency track, and `reference_hz` at the same times if it is given."""
    figure = _create_figure(title, row_count=1)
    axes = figure.add_subplot(xlabel="Time (s)", ylabel="Frequency (Hz)")
    axes.ticklabel_format(useOffset=False)
    axes.plot(tracks.time_seconds, tracks.combined_hz, color=RECORDING_COLOR, label="Recording", zorder=3)
    if reference_hz is not None:
        axes.plot(tracks.time_seconds, reference_hz, color=REFERENCE_COLOR, label="Reference, at the best match")
        axes.legend()
    return figure


def plot_phase(phasors: np.ndarray, harmonic_hz: int, edit_seconds: list[float], title: str) -> Figure:
    """Plot the phase of `phasors`, at `FRAME_RATE`. A long recording also gets zoomed panels of its first edits."""
    time_seconds = (np.arange(len(phasors)) + 0.5) / FRAME_RATE
    smoothed = gaussian_filter1d(phasors, 1)
    zoom_centers = edit_seconds[:MAX_ZOOM_PANELS] if time_seconds[-1] > ZOOM_MIN_DURATION_SECONDS else []
    row_count = 2 if zoom_centers else 1
    figure = _create_figure(title, row_count)
    grid = figure.add_gridspec(row_count, max(1, len(zoom_centers)))
    panels = [(grid[0, :], 0.0, time_seconds[-1] + 0.1)]
    for column, center in enumerate(zoom_centers):
        panels.append((grid[1, column], center - ZOOM_RADIUS_SECONDS, center + ZOOM_RADIUS_SECONDS))

    for panel_index, (subplot_spec, start, end) in enumerate(panels):
        is_visible = (time_seconds >= start) & (time_seconds <= end)
        visible_phasors = smoothed[is_visible]
        phase_degrees = np.angle(visible_phasors * visible_phasors.sum().conj(), deg=True)
        marker_size = 5 if len(visible_phasors) < 400 else 2
        axes = figure.add_subplot(subplot_spec, xlim=(start, end), ylim=(-190, 190), yticks=range(-180, 181, 90))
        axes.plot(time_seconds[is_visible], phase_degrees, ".", color=RECORDING_COLOR, markersize=marker_size)
        axes.vlines(edit_seconds, -190, 190, EDIT_COLOR, "--")
        is_first_in_row = panel_index < 2
        axes.set(xlabel="Time (s)", ylabel=f"Phase at {harmonic_hz} Hz (degrees)" if is_first_in_row else "")
    return figure


def create_unique_files(directory: Path, stem: str, *suffixes: str) -> list[Path]:
    """Create one empty file per suffix. If any of the names exists, a number is appended to `stem`."""
    stem = stem[-MAX_STEM_LENGTH:]
    with wrap_errors(f"Cannot write to {directory}", WRITE_ERROR_HINT, OSError):
        directory.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            unique_stem = stem if number == 1 else f"{stem}-{number}"
            paths = [directory / f"{unique_stem}{suffix}" for suffix in suffixes]
            if not any(map(os.path.lexists, paths)):
                break
        for path in paths:
            path.touch(exist_ok=False)
    return paths


def write_figure(figure: Figure, path: Path) -> None:
    """Render `figure` to `path`."""
    with wrap_errors(f"Cannot write {path}", WRITE_ERROR_HINT, OSError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the title contains a file name, in any script
        figure.savefig(path)


def save_new_figure(figure: Figure, directory: Path, stem: str) -> Path:
    """Save `figure` as a new PNG file in `directory`, and return its path."""
    (path,) = create_unique_files(directory, stem, ".png")
    with remove_on_failure(path):
        write_figure(figure, path)
    return path


def _create_figure(title: str, row_count: int) -> Figure:
    figure = Figure(figsize=(10, 1 + 3 * row_count), dpi=110, layout="constrained")
    printable_title = "".join(character if character.isprintable() else "?" for character in title)
    figure.suptitle(printable_title, parse_math=False)
    return figure
