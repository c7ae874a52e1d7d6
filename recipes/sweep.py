"""Train and evaluate every cell of a grid of settings, skipping finished cells, and print one results table.

python recipes/sweep.py paper-grounding --data LA --test_data LA release_in_the_wild --output_dir runs/grounding
python recipes/sweep.py my-grid.yaml --data my-recordings --output_dir runs/grid --cell $SLURM_ARRAY_TASK_ID

Any other option is passed to the training of every cell.
"""

if __name__ == "__main__":
    from allm.utils.entrypoint import run_script

    run_script("allm.recipes.sweep")

import argparse
import gc
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from allm.data.arguments import add_data_arguments, build_data_options
from allm.errors import AllmError
from allm.eval.conditions import parse_conditions
from allm.recipes import run_training
from allm.recipes.sweep_config import SweepRun, load_sweep
from allm.recipes.sweep_report import EvaluationSuite, RunDirectories, evaluate_run, report_results
from allm.utils.atomic import create_output_directory
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import logger
from allm.utils.paths import expand_path
from allm.utils.yaml_config import convert_to_argv

TRAINING_SCRIPT = Path(__file__).with_name("lora.py")


def create_sweep_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser with `--list` and the arguments that `run_sweep` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--output_dir", type=expand_path, required=True, help="directory for table.md and one subdirectory per cell"
    )
    parser.add_argument("--cell", type=int, help="run only the cell with this index, and those initialized from it")
    parser.add_argument("--list", action="store_true", help="print the indices that --cell accepts, and exit")
    parser.add_argument("--launcher", help='command that starts each training, such as "accelerate launch --multi_gpu"')
    parser.add_argument("--retime", action="store_true", help="measure the throughput of finished cells again")
    return parser


def print_chains(chains: list[list[SweepRun]]) -> None:
    """Print the `--cell` index of each chain, and the names of its runs."""
    for index, chain in enumerate(chains):
        print(index, "; then ".join(run.name for run in chain))


def run_sweep(
    chains: list[list[SweepRun]], args: argparse.Namespace, training_argv: list[str], suite: EvaluationSuite
) -> RunDirectories:
    """Train and evaluate the runs that `args.cell` selects. A run that fails is logged, and the others continue.

    Args:
        chains: The output of `load_sweep`.
        args: The arguments defined by `create_sweep_parser`.
        training_argv: Training arguments that override each run's options.
        suite: The evaluations of each trained model.

    Returns:
        The directory of every run in `chains`, selected or not, with None for a run that failed.
    """
    if args.cell is not None and not 0 <= args.cell < len(chains):
        raise AllmError(f"--cell must be from 0 to {len(chains) - 1} for this grid, but is {args.cell}.")
    output_directory = args.output_dir
    create_output_directory(output_directory)
    all_runs = [run for chain in chains for run in chain]
    run_directories: RunDirectories = {run.name: output_directory / run.directory_name for run in all_runs}
    selected_runs = all_runs if args.cell is None else chains[args.cell]
    for run in selected_runs:
        logger.info("Cell %s", run.name)
        run_directory = output_directory / run.directory_name
        try:
            argv = run.build_argv(training_argv)
            if run.parent_directory_name:
                argv += ["--init_from", str(output_directory / run.parent_directory_name / "model")]
            _train_model(argv, run_directory / "model", args.launcher)
            evaluate_run(run_directory, suite, args.retime)
        except AllmError as error:
            logger.error("error in %s: %s", run.name, error)
            run_directories[run.name] = None
    return run_directories


def _train_model(argv: list[str], model_directory: Path, launcher: str | None) -> None:
    """Train or resume a model, in a subprocess if `launcher` is given."""
    argv = [*argv, "--output_dir", str(model_directory), "--resume_from_checkpoint", "auto"]
    if launcher:
        _launch_training(launcher, argv)
    else:
        run_training(argv)
    gc.collect()


def _launch_training(launcher: str, argv: list[str]) -> None:
    with wrap_errors(f"Cannot start {launcher}", "Check --launcher.", OSError, ValueError):
        process = subprocess.Popen([*shlex.split(launcher), str(TRAINING_SCRIPT), *argv])
    try:
        exit_code = process.wait()
    finally:
        # Stops the launcher if the sweep is interrupted. After SIGKILL it would leave its workers running.
        process.terminate()
    if exit_code:
        raise AllmError(f"Training exited with status {exit_code}.")


def main(argv: list[str]) -> int:
    """Run the sweep that `argv` describes. Return 1 if any cell failed, and 0 otherwise."""
    parser = create_sweep_parser(__doc__)
    parser.add_argument("grid", metavar="GRID", help="a YAML file, or the name of one in recipes/sweeps")
    add_data_arguments(parser)
    list_argument: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("--test_data", help="the data to evaluate on (default: --data)", **list_argument)
    parser.add_argument("--split", help="the split to evaluate on (default: test, or the only one)")
    parser.add_argument("--test_filter", help="like --filter, but for evaluation only", **list_argument)
    parser.add_argument("--conditions", help="also evaluate under these conditions, as in `allm eval`", **list_argument)
    args, training_argv = parser.parse_known_args(argv)
    chains = load_sweep(args.grid)
    if args.list:
        print_chains(chains)
        return 0

    train_data = build_data_options(args)
    test_filters = args.test_filter if args.test_data else train_data.filter + args.test_filter
    test_data = replace(train_data, data=args.test_data or train_data.data, filter=test_filters)
    suite = EvaluationSuite({"": test_data}, args.split, parse_conditions(args.conditions))
    run_directories = run_sweep(chains, args, [*training_argv, *convert_to_argv(vars(train_data))], suite)
    report_results(run_directories, args.output_dir)
    return 1 if None in run_directories.values() else 0
