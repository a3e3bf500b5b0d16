"""The page of `--report`: one model's results as a self-contained HTML file, for a reader who is no specialist."""

from importlib.metadata import version

from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.evaluation.task import Task
from robustbench_clo.plotting.curves import bounds_figure, map_figure
from robustbench_clo.plotting.plots import rendered
from robustbench_clo.records.comparison import WORST_CASE
from robustbench_clo.records.wording import attack_text
from robustbench_clo.reports import plain_words
from robustbench_clo.reports.evidence import Evidence
from robustbench_clo.reports.options import ReportOptions
from robustbench_clo.reports.rendering import render
from robustbench_clo.reports.repeating import call_of, command_of

FEW_PER_CLASS = 30


def model_page(report: ModelReport, task: Task, options: ReportOptions) -> bytes:
    """Render the page. Of several attacks, it shows the worst case."""
    rows, manifest = report.by_attack[-1], report.manifests[0]
    # Classes differ most where about half of the images fall. At the largest budget, all may be at zero.
    telling = min(reversed(rows), key=lambda row: abs(2 * row.n_robust - row.n_correct))
    records = report.records(WORST_CASE if len(report.manifests) > 1 else None)
    evidence = Evidence(records, manifest.framing.size, str(telling.budget))
    headline, classes = plain_words.headline_row(rows), evidence.weakest_classes(task)
    return render(
        "model.html",
        words=plain_words,
        rows=rows,
        headline=headline,
        manifest=manifest,
        checks=list(plain_words.checks(rows, manifest, {flag for row in report.rows for flag in row.flags})),
        bounds=rendered(bounds_figure(rows), "svg"),
        examples=list(evidence.examples(task, headline.threat == "patch")),
        broken=len(evidence.broken),
        edit_map=rendered(map_figure(evidence.edit_counts, manifest.region), "svg") if evidence.broken else None,
        telling=telling,
        classes=classes,
        class_count=evidence.class_count,
        few_per_class=min(each.n for each in classes) < FEW_PER_CLASS,
        attacks=[(attack_text(each[0]), each[0]) for each in report.by_attack[: len(report.manifests)]],
        notes=report.notes,
        command=command_of(options),
        call=call_of(options),
        version=version("robustbench-clo"),
    )
