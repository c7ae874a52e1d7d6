"""The 29 statistics of the pairwise cosine similarities between windows, as defined in the paper's training code."""

import numpy as np
lazy from scipy import stats

PERCENTILES = (5, 10, 25, 50, 75, 90, 95)
STATISTIC_NAMES = (
    *("mean", "std", "variance", "min", "max", "peak_to_peak", "skewness", "kurtosis", "bimodality_coefficient"),
    *(f"q{percentile}" for percentile in PERCENTILES),
    *("iqr", "tail_weight_ratio", "trimmed_mean", "entropy", "gini_coefficient", "coefficient_of_variation"),
    *("variance_mean_ratio", "kurtosis_variance_ratio", "skewness_kurtosis_ratio", "iqr_range_ratio"),
    *("median_mean_diff", "shapiro_p", "normaltest_p"),
)
MEAN_INDEX = STATISTIC_NAMES.index("mean")
EPSILON = 1e-8
CONSTANT_TOLERANCE = 1e-12  # a smaller range of similarities is rounding error
HISTOGRAM_BINS = 20
MIN_NORMALITY_TEST_SAMPLES = 8
MAX_SHAPIRO_SAMPLES = 5000


def compute_similarities(embeddings: np.ndarray) -> np.ndarray:
    """Compute the cosine similarity of each pair of rows, sorted in ascending order."""
    normalized = embeddings.astype(np.float64)
    normalized /= np.maximum(np.linalg.norm(normalized, axis=1, keepdims=True), np.finfo(float).tiny)
    lower_triangle = np.tri(len(normalized), k=-1, dtype=bool)
    return np.sort((normalized @ normalized.T)[lower_triangle])


def compute_statistics(embeddings: np.ndarray) -> np.ndarray:
    """Compute the similarity statistics of `embeddings`, which has shape (windows, embedding_size).

    Returns:
        One value for each of `STATISTIC_NAMES`. A statistic that is undefined is NaN.
    """
    similarities = compute_similarities(embeddings)
    pair_count = len(similarities)
    mean = similarities.mean()
    variance = similarities.var()
    std = np.sqrt(variance)
    value_range = similarities[-1] - similarities[0]
    has_variation = value_range > CONSTANT_TOLERANCE

    z_scores = (similarities - mean) / std if has_variation else np.array([np.nan])
    skewness = np.mean(z_scores**2 * z_scores)
    kurtosis = np.mean(np.square(z_scores**2)) - 3

    percentile_values = np.percentile(similarities, PERCENTILES)
    quantiles = {f"q{percentile}": value for percentile, value in zip(PERCENTILES, percentile_values, strict=True)}
    iqr = quantiles["q75"] - quantiles["q25"]
    is_outlier = (similarities < quantiles["q25"] - 1.5 * iqr) | (similarities > quantiles["q75"] + 1.5 * iqr)
    trim_count = pair_count // 10

    can_test_normality = has_variation and pair_count >= MIN_NORMALITY_TEST_SAMPLES
    can_run_shapiro = can_test_normality and pair_count <= MAX_SHAPIRO_SAMPLES
    statistics = {
        "mean": mean,
        "std": std,
        "variance": variance,
        "min": similarities[0],
        "max": similarities[-1],
        "peak_to_peak": value_range,
        "skewness": skewness,
        "kurtosis": kurtosis,
        "bimodality_coefficient": _compute_bimodality(skewness, kurtosis, pair_count),
        **quantiles,
        "iqr": iqr,
        "tail_weight_ratio": np.mean(is_outlier),
        "trimmed_mean": similarities[trim_count : pair_count - trim_count].mean(),
        "entropy": _compute_entropy(similarities, has_variation),
        "gini_coefficient": _compute_gini_coefficient(similarities) if mean else 0.0,
        "coefficient_of_variation": std / (mean + EPSILON) if mean else 0.0,
        "variance_mean_ratio": _compute_ratio(variance, mean),
        "kurtosis_variance_ratio": _compute_ratio(kurtosis, variance),
        "skewness_kurtosis_ratio": _compute_ratio(skewness, kurtosis),
        "iqr_range_ratio": _compute_ratio(iqr, value_range),
        "median_mean_diff": quantiles["q50"] - mean,
        "shapiro_p": stats.shapiro(z_scores).pvalue if can_run_shapiro else np.nan,
        "normaltest_p": stats.normaltest(z_scores).pvalue if can_test_normality else np.nan,
    }
    return np.array([statistics[name] for name in STATISTIC_NAMES])


def _compute_bimodality(skewness: float, excess_kurtosis: float, sample_count: int) -> float:
    """Compute Sarle's bimodality coefficient, which is undefined for fewer than 4 samples."""
    if sample_count <= 3:
        return np.nan
    correction = 3 * (sample_count - 1) ** 2 / ((sample_count - 2) * (sample_count - 3))
    return (skewness**2 + 1) / (excess_kurtosis + correction)


def _compute_entropy(values: np.ndarray, has_variation: bool) -> float:
    """Compute the entropy, in nats, of the histogram of `values`. Constant values occupy a single bin."""
    probabilities = np.histogram(values, HISTOGRAM_BINS)[0] / len(values) if has_variation else np.ones(1)
    probabilities = probabilities[probabilities > 0]
    return float(-probabilities @ np.log(probabilities))


def _compute_gini_coefficient(sorted_values: np.ndarray) -> float:
    count = len(sorted_values)
    rank_weighted_sum = np.arange(1, count + 1) @ sorted_values
    return 2 * rank_weighted_sum / (count * sorted_values.sum()) - (count + 1) / count


def _compute_ratio(numerator: float, denominator: float) -> float:
    """Divide, or return 0 if `denominator` is NaN or within `EPSILON` of 0."""
    return numerator / (denominator + EPSILON) if abs(denominator) > EPSILON else 0.0
