"""The tables and notes of a dataset audit."""

from typing import Any

from datasets import DatasetDict

from allm.audit.features import SHORTCUT_FEATURES
from allm.data.rows import get_column
from allm.eval.report.table import Table
from allm.metrics.formatting import format_rate
from allm.utils.formatting import format_count


def build_shortcut_table(title: str, report: dict[str, Any]) -> Table:
    """Build the table of a `find_shortcuts` report. It has no rows if there were too few clips for the test."""
    rows = []
    for entry in report["cues"]:
        feature_name = SHORTCUT_FEATURES[entry["cue"]].name
        is_shortcut = "yes" if entry["shortcut"] else "no"
        p_value = f"{entry['p']:.4f}" if entry["p"] >= 1e-4 else "under 0.0001"
        rows.append([feature_name, is_shortcut, format_rate(entry["eer"]), p_value, entry["real"], entry["fake"]])
    if rows:
        rows.append(["all features combined", "", format_rate(report["together_eer"]), "", "", ""])
    return Table(title, ["Feature", "Shortcut", "EER", "p", "Typical real", "Typical fake"], rows, num_text_columns=2)


def build_audit_tables(audit: dict[str, Any]) -> list[Table]:
    """Build the shortcut table of each tested split in an `audit_dataset` report."""
    return [
        build_shortcut_table(
            f"{split}: {report['real']:,} real and {format_count(report['fake'], 'fake clip')}", report
        )
        for split, report in audit["splits"].items()
        if report["cues"]
    ]


def describe_audit(audit: dict[str, Any], dataset: DatasetDict) -> list[str]:
    """Describe which checks of the `audit_dataset` report of `dataset` found nothing or could not run."""
    notes = [f"{split}: {report['note']}" for split, report in audit["splits"].items() if report["note"]]
    if any(report["cues"] for report in audit["splits"].values()):
        notes.append("Each EER uses that feature alone; 50% is chance level. p is from a label permutation test.")
        if not audit["shortcuts"]:
            notes.append("No shortcut was found.")
    if len(dataset) == 1:
        notes.append("The data has one split, so leakage between splits was not checked.")
        return notes
    if not audit["duplicates"]:
        notes.append("No audio was found in more than one split.")
    if not any(any(get_column(rows, "speaker")) for rows in dataset.values()):
        notes.append("The data has no speaker column, so speaker overlap was not checked.")
    return notes
