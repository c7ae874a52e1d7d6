"""The report files of an evaluation: `metrics.json`, `report.html`, `results.md` and `results.tex`."""

import json
from pathlib import Path

import jinja2

from allm.eval.conditions import CLEAN, CONDITIONS
from allm.eval.report import plots, tables
from allm.eval.report.audit_tables import build_shortcut_table
from allm.eval.report.table import format_latex, format_markdown
from allm.eval.summary import Evaluation, TaskResult
from allm.metrics.bootstrap import PAIRED_TEST_METRICS
from allm.utils.atomic import write_text_atomically

TEMPLATE_PATH = Path(__file__).with_name("report.html")


def write_reports(output_directory: Path, evaluation: Evaluation) -> None:
    """Write each report file atomically. `metrics.json` is written last."""
    summary_tables = tables.build_summary_tables(evaluation)
    notes = tables.collect_warnings(evaluation) + tables.describe_settings(evaluation)
    contents = {
        "results.md": format_markdown(summary_tables, notes),
        "results.tex": format_latex(summary_tables, notes),
        "report.html": render_html_report(evaluation),
        "metrics.json": json.dumps(evaluation.to_dict(), indent=2) + "\n",
    }
    for file_name, text in contents.items():
        write_text_atomically(output_directory / file_name, text)


def render_html_report(evaluation: Evaluation) -> str:
    """Render a self-contained HTML page, without scripts or external resources."""
    clean_results_by_dataset: dict[str, list[TaskResult]] = {}
    for result in evaluation.results:
        if result.entry["condition"] == CLEAN:
            clean_results_by_dataset.setdefault(result.entry["data"], []).append(result)
    evaluated_conditions = {entry["condition"] for entry in evaluation.entries}
    conditions = {name: condition for name, condition in CONDITIONS.items() if name in evaluated_conditions}

    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    return template.render(
        evaluation=evaluation,
        entries=evaluation.entries,
        clean_results_by_dataset=clean_results_by_dataset,
        conditions=conditions,
        paired_test_table=tables.build_paired_test_table(evaluation, PAIRED_TEST_METRICS),
        rationale_table=tables.build_rationale_table(evaluation.entries),
        build_shortcut_table=build_shortcut_table,
        plots=plots,
        tables=tables,
    )
