"""See what the driver tells its workers."""

import contextlib
from collections import defaultdict
from unittest import mock


@contextlib.contextmanager
def orders_to(pipeline):
    """Once the block has ended: for each type of command, the workers that were sent one."""
    cluster, sent = pipeline._session.rpc.cluster, defaultdict(set)
    with mock.patch.object(cluster, "submit", wraps=cluster.submit) as submit:
        yield sent
    for worker, order in (call.args for call in submit.call_args_list):
        sent[type(order.command)].add(worker)
