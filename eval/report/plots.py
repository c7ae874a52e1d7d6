"""The report's plots, as coordinates for its SVG template. Importing a plotting library would add seconds to a run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from allm.eval.summary import TaskResult
from allm.metrics.detection import compute_det_curve, impute_missing_scores

PLOT_SIZE_PIXELS = 300
NUM_LINE_COLORS = 6  # the CSS classes c0 to c5
DET_TICKS = [(rate, f"{100 * rate:g}%") for rate in (0.001, 0.01, 0.05, 0.2, 0.5, 0.8)]
PERCENT_TICKS = [(fraction, f"{fraction:.0%}") for fraction in (0, 0.25, 0.5, 0.75, 1)]


class Axis(NamedTuple):
    """A plot axis.

    Attributes:
        title: The axis label.
        ticks: The value and label of each tick. The first and last values are the axis limits.
        transform: The monotonic scale function. The default is linear.
    """

    title: str
    ticks: Sequence[tuple[float, str]]
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` to pixel offsets. They can exceed the axis by 5%, which the SVG viewport clips."""
        low, high = self.transform(np.array([self.ticks[0][0], self.ticks[-1][0]]))
        return PLOT_SIZE_PIXELS * np.clip((self.transform(values) - low) / (high - low), 0, 1.05)

    @property
    def tick_positions(self) -> list[tuple[float, str]]:
        """The pixel offset and label of each tick."""
        return [(round(float(self.to_pixels(np.array(value))), 1), label) for value, label in self.ticks]


class Line(NamedTuple):
    """A legend name, the `points` attribute of an SVG polyline, and its CSS classes."""

    name: str
    points: str
    css_classes: str


class Plot(NamedTuple):
    """A square line plot."""

    title: str
    x_axis: Axis
    y_axis: Axis
    lines: list[Line]

    def add_line(self, name: str, x_values: np.ndarray, y_values: np.ndarray, css_classes: str) -> None:
        """Append a line. Consecutive points on the same pixel are merged, which bounds the size of a long curve."""
        x_pixels = self.x_axis.to_pixels(x_values)
        y_pixels = PLOT_SIZE_PIXELS - self.y_axis.to_pixels(y_values)
        points = np.round([x_pixels, y_pixels]).astype(int).T
        is_new_pixel = np.r_[True, np.diff(points, axis=0).any(axis=1)]
        self.lines.append(Line(name, " ".join(f"{x},{y}" for x, y in points[is_new_pixel].tolist()), css_classes))

    def add_diagonal(self, name: str) -> None:
        """Append the reference line y = x."""
        limits = np.array([0.0, 1.0])
        self.add_line(name, limits, limits, "reference")


def build_curve_plots(results: list[TaskResult]) -> list[Plot]:
    """Build the DET and ROC plots, with one line for each result that has both classes."""
    results = [result for result in results if result.entry["eer"] is not None]
    if not results:
        return []
    real_error_title = "Real clips classified as fake"
    det_plot = Plot(
        "DET curve",
        Axis("Fake clips classified as real", DET_TICKS, ndtri),
        Axis(real_error_title, DET_TICKS, ndtri),
        [],
    )
    roc_plot = Plot("ROC curve", Axis(real_error_title, PERCENT_TICKS), Axis("Fake clips detected", PERCENT_TICKS), [])
    det_plot.add_diagonal("equal error rates")
    roc_plot.add_diagonal("chance level")
    for index, result in enumerate(results):
        scores = impute_missing_scores(result.scores, result.is_real)
        miss_rates, false_alarm_rates, _ = compute_det_curve(scores[result.is_real], scores[~result.is_real])
        color_cycle, color = divmod(index, NUM_LINE_COLORS)
        css_classes = f"c{color} dashed" if color_cycle % 2 else f"c{color}"
        det_plot.add_line(result.entry["model_name"], false_alarm_rates, miss_rates, css_classes)
        roc_plot.add_line(result.entry["model_name"], miss_rates, 1 - false_alarm_rates, css_classes)
    return [det_plot, roc_plot]


def build_score_plots(result: TaskResult) -> list[Plot]:
    """Build the score histograms and, if both classes have scores, the reliability diagram."""
    is_scored = ~np.isnan(result.scores)
    scores, is_real = result.scores[is_scored], result.is_real[is_scored]
    if not len(scores):
        return []
    plots = [_build_histogram_plot(scores, is_real)]
    if is_real.any() and not is_real.all():
        plots.append(_build_reliability_plot(scores, is_real))
    return plots


def _build_histogram_plot(scores: np.ndarray, is_real: np.ndarray) -> Plot:
    score_limit = 2 * float(np.ceil(max(np.quantile(np.abs(scores), 0.995), 1) / 2))
    num_bins = 2 * int(np.clip(np.sqrt(len(scores)), 8, 25))
    edges = np.linspace(-score_limit, score_limit, num_bins + 1)
    histograms = {}
    for label, class_scores in (("real", scores[is_real]), ("fake", scores[~is_real])):
        if len(class_scores):
            counts, _ = np.histogram(np.clip(class_scores, -score_limit, score_limit), edges)
            histograms[label] = counts / len(class_scores)

    # A multiple of 4% makes each of the five ticks a whole percentage.
    max_fraction = np.ceil(25 * max(fractions.max() for fractions in histograms.values())) / 25
    x_ticks = [(score, f"{score:g}") for score in np.linspace(-score_limit, score_limit, 5)]
    y_ticks = [(fraction, f"{fraction:.0%}") for fraction in np.linspace(0, max_fraction, 5)]
    plot = Plot(
        "Score distributions", Axis("Score (higher means real)", x_ticks), Axis("Fraction of the class", y_ticks), []
    )
    for label, fractions in histograms.items():
        plot.add_line(label, np.repeat(edges, 2), np.r_[0, np.repeat(fractions, 2), 0], f"area {label}")
    return plot


def _build_reliability_plot(scores: np.ndarray, is_real: np.ndarray) -> Plot:
    """Build the reliability diagram with equal class weights, because `p_fake` assumes equal priors."""
    order = np.argsort(-scores)
    fake_probabilities, is_fake = expit(-scores[order]), ~is_real[order]
    weights = np.where(is_fake, 0.5 / is_fake.sum(), 0.5 / (~is_fake).sum())
    num_bins = int(np.clip(len(scores) // 20, 2, 10))
    quantiles = np.cumsum(weights) - weights / 2
    _, bins = np.unique((quantiles * num_bins).astype(int), return_inverse=True)
    bin_weights = np.bincount(bins, weights)
    predicted_fractions = np.bincount(bins, weights * fake_probabilities) / bin_weights
    observed_fractions = np.bincount(bins, weights * is_fake) / bin_weights

    x_axis = Axis("Predicted probability of fake", PERCENT_TICKS)
    plot = Plot("Calibration", x_axis, Axis("Observed fraction of fakes", PERCENT_TICKS), [])
    plot.add_diagonal("perfect calibration")
    plot.add_line("observed", predicted_fractions, observed_fractions, "c0 markers")
    return plot
