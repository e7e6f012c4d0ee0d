"""Run a function on pickled things in a new process, which shares no open file with this one."""

import pickle
import subprocess
import sys

import cloudpickle

_SCRIPT = """
import pickle, sys
function, jobs = pickle.load(sys.stdin.buffer)
pickle.dump([function(*pickle.loads(job)) for job in jobs], sys.stdout.buffer)
"""


def elsewhere(function, jobs, folder):
    """`function` must be a local one. Each job is the pickle of its arguments."""
    sent = cloudpickle.dumps((function, jobs))
    command = [sys.executable, "-c", _SCRIPT]
    return pickle.loads(subprocess.check_output(command, input=sent, cwd=folder))
