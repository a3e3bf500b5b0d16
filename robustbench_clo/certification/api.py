"""`certify` chooses a certified defense if the model has none, and proves what it can for each image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

from robustbench_clo.certification.options import CertifyOptions
from robustbench_clo.certification.records import NO_ATTACK, Certification, with_smaller_budgets
from robustbench_clo.certification.report import CertifiedReport, certified_rows
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import write_report
from robustbench_clo.core.options import takes
from robustbench_clo.core.threats import parse_budgets, threats_of
from robustbench_clo.data.catalog import refuse_inside
from robustbench_clo.evaluation.api import Job, open_job
from robustbench_clo.evaluation.choosing import NO_SPARE_IMAGES, Choice, place_of_automatic
from robustbench_clo.evaluation.notes import notes_on
from robustbench_clo.evaluation.options import EvaluateOptions
from robustbench_clo.evaluation.spare_images import spare_images, wanted_images
from robustbench_clo.plotting.plots import rendered
from robustbench_clo.plugins.chains import Chain, listed
from robustbench_clo.runtime.workers import current_workers

FIGURE_FORMATS = ".png", ".svg", ".pdf"
SET_APART_FROM, SET_APART_SHARE = 100, 0.2
"""A data set with nothing to spare gives up to a fifth of its images to the choice, if it has at least 100."""


@takes(CertifyOptions)
def certify(options: CertifyOptions) -> CertifiedReport:
    """Prove how much accuracy a classifier keeps against every edit within a budget.

    A model without a certified defense gets the one that certifies the most, chosen on images that are not scored.

    Returns:
        A report. Its `rows` hold the clean and certified accuracy at each budget, `defense` names the defense,
        `figure()` draws certified accuracy against the budget, and `records()` gives the result for each image.

    Raises:
        CloBenchError: An option, the model or the data cannot be used. The message says what to change.

    Example:
        >>> report = certify("vit_small_patch16_224", "imagenette", budget=2, limit=100)
        >>> print(report.defense, report.rows[0].certified_acc)
    """
    if isinstance(options.model, list | tuple):
        raise CloBenchError("`certify` takes one model. Run it for each, with the same `out`.")
    budgets = parse_budgets(options.budget)
    _require_places(options)
    shared = {name: value for name, value in vars(options).items() if name not in ("choose_on", "figure", "budget")}
    run = EvaluateOptions(**shared, budget=budgets, attack=NO_ATTACK.instance, tuned=False)
    defenses, notes = listed(options.defense), list[str]()
    if defenses[:1] == ["covering"] and budgets[0].isdigit():
        defenses = [f"covering:pixels={max(map(int, budgets))}", *defenses[1:]]
        run = replace(run, defense=defenses)
    Chain.load(defenses)  # a misspelt one fails before the choice
    if place := place_of_automatic(defenses):
        raise CloBenchError("A defense before the volumizer voids its certificate. Name the volumizer first.")
    is_open = place == 0 or not defenses
    with open_job(replace(run, defense=None) if is_open else run) as job:
        if not is_open or (not defenses and (job.task.certifier or job.task.uncertified)):
            if options.choose_on is not None:
                raise CloBenchError("The defense is given, or is part of the model. Leave out --choose-on.")
            return _certified(job, budgets, options, notes)
        if job.task.certifier:
            raise CloBenchError("The model has a certified defense of its own. Leave out --defense.")
        if "random" in job.task.flags:
            raise CloBenchError("The model is random, so no vote of it can be certified. Turn its randomness off.")
        spare = spare_images(job.task, job.setup, options.dataset, options.choose_on)
        if spare is None and options.limit is None and (total := len(job.task.labels)) >= SET_APART_FROM:
            apart = min(wanted_images(job.task.framing.network_pixels), int(SET_APART_SHARE * total))
            run = replace(run, limit=total - apart)
            notes.append(f"{apart} of the {total:,} images were set apart. --choose-on lets all of them be scored.")
            with open_job(replace(run, defense=None)) as fewer:
                spare = spare_images(fewer.task, fewer.setup, options.dataset)
        choice = Choice(job.task, threats_of(budgets, job.task.framing.size), defenses[1:], masking=not defenses)
        spec = choice.best(spare, options.progress)
    if spec is None:
        raise CloBenchError(
            f"No defense can certify a budget of {budgets[0]} for this model and these images. Lower --budget, or "
            "name a defense with its options."
        )
    chosen_on = f"The defense was chosen on {len(spare.labels):,} other images of {spare.name}." if spare else None
    notes.insert(0, chosen_on or NO_SPARE_IMAGES.format(spec))
    with open_job(replace(run, defense=[spec, *defenses[1:]])) as job:
        return _certified(job, budgets, options, notes)


def _require_places(options: CertifyOptions) -> None:
    """Refuse a figure or a folder that could not be written, before the long work and not after it."""
    places = {"--out": Path(options.out).expanduser()} if options.out is not None else {}
    if options.figure is not None:
        figure = Path(options.figure).expanduser()
        if figure.suffix.lower() not in FIGURE_FORMATS or figure.is_dir():
            raise CloBenchError(f"--figure {figure} must be a file that ends in one of {', '.join(FIGURE_FORMATS)}.")
        places["--figure"] = figure.parent
    for option, folder in places.items():
        refuse_inside(folder, options.dataset, option)
        with explained(f"{folder} cannot be written", f"Choose another {option}."):
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()


def _certified(job: Job, budgets: Sequence[str], options: CertifyOptions, notes: Sequence[str]) -> CertifiedReport:
    task, size = job.task, job.task.framing.size
    if task.uncertified:
        raise CloBenchError(f"The model has no certificate: {task.uncertified}. See docs/certifying.md.")
    if task.certifier is None:
        raise CloBenchError(f"{task.defense.name} gives no certificate. Leave out --defense to have one chosen.")
    sweep = Certification(
        NO_ATTACK.instance, with_smaller_budgets(threats_of(budgets, size), size), 1, job.setup.seed, None
    )

    def progress(step: str, share: float) -> None:
        options.progress("Certifying" if step == NO_ATTACK.name else step, share)

    evaluation = replace(job, attacks=[(NO_ATTACK, sweep)], progress=progress).run()
    curve = certified_rows(evaluation.rows)
    # A proof covers adaptive attacks, so the warning about their absence does not apply.
    notes = [*notes, *notes_on(task, [replace(row, setting="adaptive") for row in evaluation.rows])]
    if job.setup.defense and "chance" in evaluation.rows[0].flags:
        notes.append("A network that was not trained with its defense can also be at chance. Try `train --budget`.")
    report = CertifiedReport([row for row in curve if str(row.budget) in budgets], curve, notes, evaluation)
    in_out = options.out and Path(options.out, f"certified-{evaluation.manifests[0].key[:8]}.png")
    if (file := options.figure or in_out) and current_workers().leads:
        path = Path(file).expanduser()
        write_report(path, rendered(report.figure(), path.suffix.lower()[1:]))
        notes.append(f"The figure is {file}.")
    return report
