"""Writing a run's reports into its folder."""

from pathlib import Path

from mpt.runs.folder import RunFolder, replacing
from mpt.runs.load import REPORT_ROWS, load_run
from mpt.runs.reports.html_report import run_page
from mpt.runs.reports.json_report import build_report, strict_json
from mpt.runs.thinned import events_mark, keep_thinned


def write_reports(folder: RunFolder) -> None:
    """Write report.json and report.html from the run's events."""
    mark = events_mark(folder, REPORT_ROWS)
    run = load_run(folder.path, REPORT_ROWS)
    if not run.gaps:  # or the damaged lines would go unsaid next time
        keep_thinned(folder, run.series, mark)
    _replace_file(folder.report, strict_json(build_report(run)) + "\n")
    _replace_file(folder.report_html, run_page(run))


def _replace_file(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
