"""Training of the coherence detector: feature extraction, feature selection, domain adaptation and boosting."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets
from sklearn.feature_selection import RFE
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.class_weight import compute_sample_weight
from transformers import TrainingArguments
from xgboost import XGBClassifier

from allm.baselines.coherence.adaptation import fit_coral_transform, fit_mmd_transform
from allm.baselines.coherence.classifier import (
    RULE_FILE_NAME,
    TREES_FILE_NAME,
    impute_missing_values,
    save_source_transform,
)
from allm.baselines.coherence.embedders import load_embedder
from allm.baselines.coherence.features import MAX_SEGMENT_WINDOWS, MIN_WINDOWS, CoherenceFeatureExtractor
from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.coherence.statistics import MEAN_INDEX, STATISTIC_NAMES
from allm.baselines.frozen_encoder import create_output_cache, save_frozen_encoder
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.rows import iter_trials
from allm.encoders import EncoderSpec
from allm.errors import AllmError
from allm.options import parse_layer_count
from allm.utils.devices import resolve_training_dtype
from allm.utils.logging import logger, track_progress

XGBOOST_PARAMETERS = {"learning_rate": 0.1, "max_depth": 6, "subsample": 0.8, "colsample_bytree": 0.8, "gamma": 0.1}
NUM_FOLDS = 5
MIN_F1_GAIN = 0.005
MAX_FORWARD_FEATURES = 15
MIN_TARGET_ROWS = 10


class FeatureTable(NamedTuple):
    """The features of a split, with one row per segment."""

    features: np.ndarray  # (segments, statistics)
    is_real: np.ndarray
    window_counts: np.ndarray


def train_coherence_detector(
    data: DatasetDict, options: CoherenceOptions, args: TrainingArguments, model_directory: Path
) -> dict[str, Any]:
    """Fit the decision rule to the `train` split of `data`, and save it and the embedder to `model_directory`.

    Returns:
        The report that is saved in `training.json`.

    Raises:
        AllmError: If too few training or target recordings are long enough to score.
    """
    target_rows = _load_target_rows(data, options)
    family, embedder = load_embedder(EncoderSpec(options.encoder, parse_layer_count(options.encoder_layers)))
    save_frozen_encoder(model_directory, family, embedder)
    dtype = resolve_training_dtype(options.dtype, args)
    cache = create_output_cache(
        options.cache_dir, "coherence", embedder, CoherenceFeatureExtractor, dtype, options.window_seconds
    )
    feature_extractor = CoherenceFeatureExtractor(embedder, options, args.device, dtype, cache)

    train_table = _build_feature_table(feature_extractor, data["train"], "train")
    if np.bincount(train_table.is_real, minlength=2).min() < 2:
        min_seconds = options.window_seconds + (MIN_WINDOWS - 1) * options.effective_hop_seconds
        raise AllmError(
            f"Fewer than two real or two fake training recordings have {min_seconds:g} s of active audio. "
            "Use longer recordings, or a smaller --window_seconds."
        )
    target_features = train_table.features
    if target_rows is not None:
        target_features = _build_feature_table(feature_extractor, target_rows, "target").features
        if len(target_features) < MIN_TARGET_ROWS:
            raise AllmError(
                f"Only {len(target_features)} target recordings can be scored. "
                f"Pass --target_data with at least {MIN_TARGET_ROWS}."
            )

    # Most statistics depend on the number of windows, so inference splits long audio into segments of a length that
    # occurred in training.
    min_segment_windows = min(MAX_SEGMENT_WINDOWS, int(np.percentile(train_table.window_counts, 90)))
    rule: dict[str, Any] = {"stretch_windows": min_segment_windows}
    if options.rule == "trees":
        rule |= _train_trees(train_table, target_features, options, args.seed, model_directory)
    else:
        rule["threshold"] = float(np.percentile(target_features[:, MEAN_INDEX], options.percentile))
    (model_directory / RULE_FILE_NAME).write_text(json.dumps(rule, indent=2) + "\n", "utf-8")
    return {"stretches": len(train_table.is_real), "selected": rule.get("selected", ["mean"])}


def select_features(features: np.ndarray, is_real: np.ndarray, options: CoherenceOptions, seed: int) -> list[int]:
    """Select non-constant columns of `features` with the method `options.selection`, and return their indices.

    Raises:
        AllmError: If every column is constant.
    """
    candidate_columns = np.flatnonzero(np.ptp(features, axis=0) > 0).tolist()
    if not candidate_columns:
        raise AllmError("Every training recording has identical statistics. Check that the recordings differ.")
    if options.selection == "none" or len(candidate_columns) <= options.selected_features:
        return candidate_columns
    if options.selection == "rfe":
        selector = RFE(_build_xgboost(seed), n_features_to_select=options.selected_features)
        selector.fit(features[:, candidate_columns], is_real, sample_weight=compute_sample_weight("balanced", is_real))
        return [candidate_columns[index] for index in selector.get_support(indices=True)]
    return _run_forward_selection(features, is_real, candidate_columns, options.selected_features, seed)


def _run_forward_selection(
    features: np.ndarray, is_real: np.ndarray, candidate_columns: list[int], min_count: int, seed: int
) -> list[int]:
    """Greedily add the column that most improves cross-validated macro-F1, then fill up to `min_count` by AUC."""
    fold_count = min(NUM_FOLDS, np.bincount(is_real).min())
    folds = list(StratifiedKFold(fold_count, shuffle=True, random_state=seed).split(features, is_real))

    def compute_macro_f1(columns: list[int]) -> float:
        subset = features[:, columns]
        predictions = np.empty_like(is_real)
        for train_indices, test_indices in folds:
            classifier = _fit_xgboost(subset[train_indices], is_real[train_indices], seed)
            predictions[test_indices] = classifier.predict(subset[test_indices])
        return f1_score(is_real, predictions, average="macro")

    def compute_separability(column: int) -> float:
        return abs(roc_auc_score(is_real, features[:, column]) - 0.5)

    remaining_columns = sorted(candidate_columns, key=compute_separability, reverse=True)
    selected_columns = [remaining_columns.pop(0)]
    best_f1 = compute_macro_f1(selected_columns)
    while remaining_columns and len(selected_columns) < MAX_FORWARD_FEATURES and best_f1 + MIN_F1_GAIN < 1:
        candidates = track_progress(remaining_columns, f"Selecting statistic {len(selected_columns) + 1}")
        f1_scores = [compute_macro_f1([*selected_columns, column]) for column in candidates]
        if max(f1_scores) <= best_f1 + MIN_F1_GAIN:
            break
        best_f1 = max(f1_scores)
        selected_columns.append(remaining_columns.pop(f1_scores.index(best_f1)))
    missing_count = max(0, min_count - len(selected_columns))
    return selected_columns + remaining_columns[:missing_count]


def _load_target_rows(data: DatasetDict, options: CoherenceOptions) -> Dataset | None:
    """Return the rows of the target domain, or None if the options use no target."""
    if options.target_data:
        target_splits = load_dataset(DataOptions([options.target_data]), require_labels=False)
        return concatenate_datasets(list(target_splits.values()))
    return data["validation"] if options.adaptation != "none" else None


def _build_feature_table(feature_extractor: CoherenceFeatureExtractor, rows: Dataset, split: str) -> FeatureTable:
    segments = []
    is_real = []
    skip_reasons = []
    for trial in track_progress(iter_trials(rows), f"Embedding {split} audio", len(rows)):
        reading, trial_segments = feature_extractor(trial.audio)
        if not trial_segments:
            skip_reasons.append(reading.reason or reading.error)
        for segment in trial_segments:
            segments.append(segment)
            is_real.append(trial.label == "real")
    if skip_reasons:
        logger.warning(
            "Skipped %d of %d %s rows. First reason: %s.", len(skip_reasons), len(rows), split, skip_reasons[0]
        )
    return FeatureTable(
        features=np.reshape([segment.statistics for segment in segments], (-1, len(STATISTIC_NAMES))),
        is_real=np.array(is_real, bool),
        window_counts=np.array([segment.window_count for segment in segments]),
    )


def _train_trees(
    train_table: FeatureTable, target_features: np.ndarray, options: CoherenceOptions, seed: int, model_directory: Path
) -> dict[str, Any]:
    """Fit and save the XGBoost model, and return the entries of `rule.json` that describe its inputs."""
    medians = np.ma.median(np.ma.masked_invalid(train_table.features), axis=0).filled(0.0)
    features = impute_missing_values(train_table.features, medians)
    columns = select_features(features, train_table.is_real, options, seed)
    selected_names = [STATISTIC_NAMES[column] for column in columns]
    logger.info("Selected statistics: %s.", ", ".join(selected_names))
    features = features[:, columns]

    if options.adaptation != "none":
        target_features = impute_missing_values(target_features, medians)[:, columns]
        if options.adaptation == "coral":
            transform = fit_coral_transform(features, target_features)
        else:
            transform = fit_mmd_transform(features, target_features, seed)
        features = transform(features)
        if options.target_data:  # otherwise the validation split is the target, and needs no transform
            save_source_transform(model_directory, transform)

    classifier = _fit_xgboost(features, train_table.is_real, seed)
    classifier.get_booster().save_model(model_directory / TREES_FILE_NAME)
    return {"selected": selected_names, "medians": medians[columns].tolist()}


def _build_xgboost(seed: int) -> XGBClassifier:
    # On macOS, xgboost and torch load different OpenMP runtimes, and xgboost crashes if it starts threads.
    return XGBClassifier(n_estimators=100, **XGBOOST_PARAMETERS, random_state=seed, n_jobs=1)


def _fit_xgboost(features: np.ndarray, is_real: np.ndarray, seed: int) -> XGBClassifier:
    return _build_xgboost(seed).fit(features, is_real, sample_weight=compute_sample_weight("balanced", is_real))
