"""The commands that compare and picture models."""

from argparse import Namespace

from ..data.sources import events_of, load_data
from ..errors import InputError
from ..models import MODELS
from ..recommender import Recommender
from ..settings import Settings, as_cutoffs
from ..tools import plots
from ..tools import sweep as sweeps
from .config import item_table, training_options


def sweep(arguments: Namespace) -> None:
    options, reading = training_options(arguments)
    cutoffs = as_cutoffs(options.get("cutoffs", Settings.cutoffs))
    k = arguments.k or cutoffs[0]
    options["cutoffs"] = (*cutoffs, k)
    recipe = Recommender(**options).recipe
    if arguments.ablations:
        variants = {"full": {}, **MODELS[recipe.model_name].ablations}
    else:
        variants = sweeps.grid(dict(arguments.vary)) if arguments.vary else {recipe.preset: {}}
    data = load_data(arguments.data, **reading)
    items = item_table(arguments, events_of(data))
    table = sweeps.sweep(
        recipe, data, variants, arguments.seeds, arguments.out, arguments.jobs, not arguments.quiet, items
    )
    print(sweeps.format_sweep(table, k))
    print(f"Every metric is in {arguments.out / 'sweep.csv'}.")


def plot(arguments: Namespace) -> None:
    if arguments.picture == "intents":
        plots.plot_intents(
            {str(folder): Recommender.load(folder).fitted for folder in arguments.folders}, arguments.out
        )
    elif arguments.k < 1:
        raise InputError(f"k must be at least 1, got {arguments.k}.")
    else:
        plots.plot_user(Recommender.load(arguments.folder).fitted, arguments.user, arguments.k, arguments.out)
    print(f"Wrote {arguments.out}.")
