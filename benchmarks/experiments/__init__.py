"""Seeded learning experiments: `python -m benchmarks.experiments NAME`.

An experiment is a module, named in `NAMES`, with:

    SEEDS: how many seeds each variant gets.
    variants(settings) -> {name: function}. The runner seeds torch and calls the function, which
        builds a model, trains it with `training.train`, and returns JSON-ready measurements.
    tables(runs) -> Markdown, and figures(runs) -> {file name: Figure}, from stored data alone.
        `runs` is {variant: [the measurements of each seed]}.
"""

NAMES = (
    "drop-in",
    "same-learning",
    "multi-hop",
    "plain-needle",
    "needle",
    "width",
    "recall",
    "pixels",
    "listops",
    "listops-full",
)
