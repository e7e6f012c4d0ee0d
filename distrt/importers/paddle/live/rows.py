"""The table for a program that was traced from a live layer, in the modes that it had."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from distrt.importers.paddle.table import paddle_table
from distrt.importers.source import Row, Table
from distrt.ir.modes import EVAL, TRAIN
from distrt.tracing.custom_gradient import Seed, seeds_for, with_gradients
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import evaluator
from distrt.tracing.trace import Trace

SEEDS, GRADIENTS = "distrt.seeds", "distrt.gradients"
DROPOUTS = ("dropout", "fused_dropout_add", "flash_attn", "rnn", "rrelu")
_BATCH_NORMS = ("batch_norm", "sync_batch_norm")


def in_its_own_mode(row: Row, may_train: bool = True) -> Row:
    """A row that follows the operator's `is_test`, and not the mode of the trace."""

    def moded(*operands: Any, is_test: bool = False, **attributes: Any) -> Any:
        with cast(Trace, evaluator()).in_modes(TRAIN if may_train and not is_test else EVAL):
            return row(*operands, **attributes)

    own = inspect.signature(moded).parameters["is_test"]
    signature = inspect.Signature([*inspect.signature(row).parameters.values(), own])
    moded.__signature__ = signature  # type: ignore[attr-defined]
    return moded


def _seeds(*values: Expr) -> list[Seed]:
    return seeds_for(values)


def _gradients(*operands: Expr, note: str) -> list[Expr]:
    """The operands are the seeds, and then each source with its gradient.

    A `note` says why the backward pass could not be traced.
    """
    seeds = list(itertools.takewhile(lambda one: isinstance(one, Seed), operands))
    pairs = operands[len(seeds) :]
    return [*with_gradients(cast(list[Seed], seeds), pairs[::2], pairs[1::2], note), *pairs]


def live_table(overrides: Mapping[str, Row] = {}) -> Table:
    table = paddle_table()
    rows = {name: in_its_own_mode(table.rows[name]) for name in (*DROPOUTS, *_BATCH_NORMS)}
    rows |= {SEEDS: _seeds, GRADIENTS: _gradients, **overrides}
    return replace(table, rows={**table.rows, **rows}, make=live_table)
