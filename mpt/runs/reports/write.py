"""Writing a run's reports into its folder."""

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
    with replacing(folder.report) as draft:
        draft.write_text(strict_json(build_report(run)) + "\n", encoding="utf-8", errors="replace")
    with replacing(folder.report_html) as draft:
        draft.write_text(run_page(run), encoding="utf-8", errors="replace")
