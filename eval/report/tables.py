"""The tables and notes of an evaluation, formatted once for the terminal, Markdown, LaTeX and HTML."""

from collections import Counter, defaultdict
from typing import Any

from allm.eval.breakdowns import FAKE_ONLY_COLUMNS, NO_PREDICTION, WORST_ERROR_COLUMNS
from allm.eval.conditions import CLEAN
from allm.eval.rationale_metrics import CHECK_DESCRIPTIONS
from allm.eval.report.table import Table
from allm.eval.summary import Evaluation
from allm.metrics.detection import METRIC_TITLES
from allm.metrics.formatting import describe_bootstrap, format_metric, format_rate

type Entry = dict[str, Any]  # an element of `results` in `metrics.json`

SECONDARY_METRICS = ("min_dcf", "cllr", "accuracy", "macro_f1")
REPLY_METRIC_TITLES = {
    "correct": "held-out questions and follow-ups answered correctly",
    "replies_verified": "replies that pass verification",
    "rationales_verified": "rationales that pass verification",
    "exact_match": "exact match of messages turns",
}


def build_summary_tables(evaluation: Evaluation) -> list[Table]:
    """Build the nonempty tables of `results.md` and `results.tex`."""
    entries = evaluation.entries
    tables = [
        build_eer_table(entries),
        build_secondary_metrics_table(entries),
        *build_condition_tables(entries),
        build_paired_test_table(evaluation),
        build_rationale_table(entries),
        *build_conversation_tables(evaluation.conversations),
        *(build_confusion_table(entry, "kinds") for entry in entries if entry["kinds"]),
    ]
    return [table for table in tables if table.rows]


def build_terminal_tables(evaluation: Evaluation, max_breakdown_rows: int) -> list[Table]:
    """Build the summary tables, followed by the breakdowns if there is only one model and one dataset."""
    tables = build_summary_tables(evaluation)
    clean_entries = _select_clean_entries(evaluation.entries)
    if len(clean_entries) == 1:
        tables += build_breakdown_tables(clean_entries[0], max_breakdown_rows)
    return tables


def collect_warnings(evaluation: Evaluation) -> list[str]:
    """List each warning once, prefixed with the model or the dataset to which it applies."""
    entries_by_warning: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in evaluation.entries:
        for warning in entry["warnings"]:
            entries_by_warning[entry["model_name"], warning].append(entry)

    entry_counts = Counter(entry["model_name"] for entry in evaluation.entries)
    messages = []
    for (model_name, warning), entries in entries_by_warning.items():
        scope = model_name
        if len(entries) != entry_counts[model_name]:
            scope += f" on {'; '.join(map(_format_dataset_name, entries))}"
        messages.append(f"{scope}: {warning}")

    for entry in evaluation.conversations:
        messages.extend(f"{entry['model_name']}: {warning}" for warning in entry["warnings"])

    dataset_names = {entry["data"]: entry["data_name"] for entry in evaluation.entries}
    for source, audit in evaluation.audits.items():
        messages.extend(f"{dataset_names[source]}: {warning}" for warning in audit["warnings"])
    return list(dict.fromkeys(messages))


def describe_settings(evaluation: Evaluation) -> list[str]:
    """Describe the settings that a reader needs in order to compare these metrics with others."""
    bootstrap_notes = [
        f"{entry['data_name']}: {describe_bootstrap(entry['bootstrap'])}"
        for entry in evaluation.entries
        if entry["intervals"]
    ]
    notes = list(dict.fromkeys(bootstrap_notes))
    max_seconds, filters = evaluation.settings["max_seconds"], evaluation.settings["filter"]
    if max_seconds:
        notes.append(f"Only the first {max_seconds:g} s of each clip were scored.")
    else:
        model_limits = {entry["model_name"]: entry["max_seconds"] for entry in evaluation.entries}
        notes.extend(
            f"{name}: only the first {seconds:g} s of each clip were scored, as in its training."
            for name, seconds in model_limits.items()
            if seconds
        )
    if filters:
        notes.append(f"Rows were filtered by {' and '.join(filters)}.")
    return notes


def build_eer_table(entries: list[Entry]) -> Table:
    """Build the table of EER on clean audio, with one row per model and one column per dataset."""
    cells = {
        (entry["model_name"], entry["data_name"]): _format_with_interval(entry, "eer")
        for entry in _select_clean_entries(entries)
    }
    model_names = list(dict.fromkeys(model_name for model_name, _ in cells))
    dataset_names = list(dict.fromkeys(dataset_name for _, dataset_name in cells))
    rows = []
    for model_name in model_names:
        rows.append([model_name, *(cells.get((model_name, dataset_name), "-") for dataset_name in dataset_names)])
    return Table("EER", ["Model", *dataset_names], rows)


def build_secondary_metrics_table(entries: list[Entry]) -> Table:
    """Build the table of `SECONDARY_METRICS` on clean audio, with one row per model and dataset."""
    rows = []
    for entry in _select_clean_entries(entries):
        values = [format_metric(name, entry[name]) for name in SECONDARY_METRICS]
        rows.append([entry["model_name"], entry["data_name"], *values, _format_scored_count(entry)])
    headers = ["Model", "Data", *(METRIC_TITLES[name] for name in SECONDARY_METRICS), "Scored"]
    return Table("Other metrics", headers, rows, num_text_columns=2)


def build_condition_tables(entries: list[Entry]) -> list[Table]:
    """Build one table for each model and dataset that has several conditions."""
    rows_by_title: dict[str, list[list[str]]] = defaultdict(list)
    for entry in entries:
        row = [
            entry["condition"],
            _format_with_interval(entry, "eer"),
            format_metric("cllr", entry["cllr"]),
            format_metric("macro_f1", entry["macro_f1"]),
            _format_scored_count(entry),
        ]
        rows_by_title[f"Conditions: {entry['model_name']} on {entry['data_name']}"].append(row)
    headers = ["Condition", "EER", "Cllr", "Macro-F1", "Scored"]
    return [Table(title, headers, rows) for title, rows in rows_by_title.items() if len(rows) > 1]


def build_rationale_table(entries: list[Entry]) -> Table:
    """Build the table of the pass rate of each rationale check."""
    rows = []
    for entry in entries:
        if not entry["explanations"]:
            continue
        for name, description in CHECK_DESCRIPTIONS.items():
            check = entry["explanations"][name]
            count = f"{check['passed']:,} of {check['of']:,}"
            rows.append([entry["model_name"], entry["data_name"], description, format_rate(check["share"]), count])
    return Table("Rationales", ["Model", "Data", "Check", "Pass rate", "Count"], rows, num_text_columns=3)


def build_conversation_tables(conversations: list[Entry]) -> list[Table]:
    """Build the tables of accuracy by task and of the other reply metrics, for each model and dataset."""
    tables = []
    for entry in conversations:
        scope = f"{entry['model_name']} on {entry['data_name']}"
        task_rows = [
            [task, _format_pass_rate(entry["tasks"].get(task)), _format_pass_rate(entry["follow_up_tasks"].get(task))]
            for task in sorted(entry["tasks"] | entry["follow_up_tasks"])
        ]
        if task_rows:
            task_rows.append(
                ["all", *(_format_pass_rate(entry[f"{key}_correct"]) for key in ("questions", "follow_ups"))]
            )
            tables.append(Table(f"Held-out questions: {scope}", ["Task", "Questions", "Follow-ups"], task_rows))
        rows = [
            [title, _format_pass_rate(entry[key])] for key, title in REPLY_METRIC_TITLES.items() if entry[key]["of"]
        ]
        if entry["token_f1"] is not None:
            rows.append(["token F1 of messages turns", format_rate(entry["token_f1"])])
        tables.append(Table(f"Raw replies: {scope}", ["Metric", "Value"], rows))
    return tables


def build_paired_test_table(evaluation: Evaluation, metric_names: tuple[str, ...] = ("eer",)) -> Table:
    """Build the table of paired tests, with one row per pair of models and element of `metric_names`."""
    rows = []
    for comparison in evaluation.compare_models():
        model_pair, dataset_name = " minus ".join(comparison["names"]), _format_dataset_name(comparison)
        for name in metric_names:
            test = comparison[name]
            difference = format_metric(name, test["difference"], test["interval"])
            rows.append([model_pair, dataset_name, METRIC_TITLES[name], difference, f"{test['p']:.3f}"])
    return Table("Paired tests", ["Models", "Data", "Metric", "Difference", "p"], rows, num_text_columns=3)


def build_all_metrics_table(entries: list[Entry]) -> Table:
    """Build the table of every defined metric and the clip counts, with one column per entry."""
    rows = []
    for name, title in METRIC_TITLES.items():
        if any(entry[name] is not None for entry in entries):
            rows.append([title, *(_format_with_interval(entry, name) for entry in entries)])
    for key in ("scored", "undetermined", "failed"):
        rows.append([key.capitalize(), *(f"{entry[key]:,}" for entry in entries)])
    return Table("All metrics", ["Metric", *(entry["model_name"] for entry in entries)], rows)


def build_confusion_table(entry: Entry, key: str = "confusion") -> Table:
    """Build the table of the confusion matrix `entry[key]`: `confusion` for verdicts, or `kinds` for subtypes."""
    matrix = entry[key]
    rows = []
    for label, counts in matrix["counts"].items():
        rows.append([label, *(f"{count:,}" for count in counts.values())])
    target_name = matrix.get("key", "verdict")
    title = f"{entry['model_name']} on {_format_dataset_name(entry)}: {target_name}, {matrix['accuracy']:.1%} accuracy"
    return Table(title, ["Label", *(f"predicted {label}" for label in matrix["counts"]), NO_PREDICTION], rows)


def build_breakdown_tables(entry: Entry, max_rows: int | None = None) -> list[Table]:
    """Build one table per breakdown column, with the `max_rows` categories of highest error rate in that order."""
    tables = []
    for column, categories in entry["breakdowns"].items():
        count_keys = ["real", "fake"]
        rate_titles = {"eer": "EER", "real_wrong": "Real errors", "fake_wrong": "Fake errors", "coverage": "Scored"}
        if column in FAKE_ONLY_COLUMNS:
            count_keys.remove("real")
            del rate_titles["real_wrong"]
        rows = []
        for category in sorted(categories, key=_get_error_rate, reverse=True)[:max_rows]:
            counts = [f"{category[key]:,}" for key in count_keys]
            rates = [format_rate(category[key]) for key in rate_titles]
            rows.append([category["value"], *counts, *rates])
        title = f"By {column}"
        if len(rows) < len(categories):
            title += f", the worst {len(rows)} of {len(categories)}"
        headers = [column.capitalize(), *map(str.capitalize, count_keys), *rate_titles.values()]
        tables.append(Table(title, headers, rows))
    return tables


def build_worst_errors_table(entry: Entry) -> Table:
    """Build the table of the most confident errors."""
    errors = entry["worst_errors"]
    columns = [column for column in WORST_ERROR_COLUMNS if any(error.get(column) for error in errors)]
    rows = []
    for error in errors:
        rows.append([error["id"], error["label"], *(error[column] for column in columns), f"{error['score']:.2f}"])
    headers = ["Clip", "Label", *map(str.capitalize, columns), "Score"]
    return Table("Worst errors", headers, rows, num_text_columns=len(headers) - 1)


def _select_clean_entries(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry["condition"] == CLEAN]


def _get_error_rate(category: dict[str, Any]) -> float:
    """Return the EER of a breakdown category, or its error rate if it has only one class."""
    if category["eer"] is not None:
        return category["eer"]
    return category["real_wrong"] or category["fake_wrong"] or 0


def _format_dataset_name(entry: Entry) -> str:
    return entry["data_name"] if entry["condition"] == CLEAN else f"{entry['data_name']}, {entry['condition']}"


def _format_with_interval(entry: Entry, name: str) -> str:
    return format_metric(name, entry[name], entry["intervals"].get(name))


def _format_pass_rate(rate: dict[str, Any] | None) -> str:
    return f"{format_rate(rate['share'])} ({rate['passed']:,} of {rate['of']:,})" if rate and rate["of"] else "-"


def _format_scored_count(entry: Entry) -> str:
    return f"{entry['scored']:,} of {entry['clips']:,}"
