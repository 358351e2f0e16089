"""Detectron2's usual training command line, which tools/train_net.py runs."""

import argparse
from pathlib import Path

from coal_d2.cli.error_handling import handle_cli_errors
from coal_d2.utils.errors import require_detectron2
from coal_d2.utils.imports import import_custom_modules


def main() -> None:
    with handle_cli_errors():
        require_detectron2("Training")
        from coal_d2.training.launch import launch

        args = _build_parser().parse_args()
        launch(_run_process, (args,), args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _build_parser() -> argparse.ArgumentParser:
    from detectron2.engine import default_argument_parser

    parser = default_argument_parser()
    parser.add_argument("--data", type=Path, help="labeled images; by default DATASETS.*, or datasets/coal_gangue")
    parser.add_argument("--classes", help="names for the pixel values of mask images")
    parser.add_argument("--minutes", type=float, help="train for this long")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in OUTPUT_DIR")
    parser.add_argument(
        "--custom-imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers your own components",
    )
    return parser


def _run_process(args: argparse.Namespace) -> None:
    """Run in each process of the launch, which has to set up its own error handling and imports."""
    with handle_cli_errors():
        from coal_d2.evaluation.tables import format_report
        from coal_d2.workflows.train import evaluate_run, train_model

        import_custom_modules(args.custom_imports)
        overrides = args.opts or []
        if args.eval_only:
            report = evaluate_run(args.data, config_file=args.config_file, overrides=overrides, classes=args.classes)
        else:
            result = train_model(
                args.data,
                config_file=args.config_file,
                minutes=args.minutes,
                overrides=overrides,
                resume=args.resume,
                overwrite=args.overwrite,
                classes=args.classes,
            )
            report = result.report
        if report:
            print(format_report(report))
