"""Submit a training script to a Ray cluster as a job, and follow its log to the end.

python examples/submit_job.py --address http://127.0.0.1:8265 examples/train_gpt.py --steps 100

This needs ray[default]. The script's folder and distrt itself travel with the job.
"""

import argparse
import asyncio
import shlex
from pathlib import Path

from ray.job_submission import JobStatus, JobSubmissionClient

import distrt


async def follow(client, job):
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)
    while not (status := client.get_job_status(job)).is_terminal():
        await asyncio.sleep(0.5)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="http://127.0.0.1:8265", help="the head's dashboard")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no script {options.script}")

    client = JobSubmissionClient(options.address)
    job = client.submit_job(
        entrypoint=shlex.join(["python", f"./{options.script.name}", *options.arguments]),
        runtime_env={
            "working_dir": str(options.script.parent.resolve()),
            "py_modules": [distrt],
            "excludes": ["__pycache__"],
        },
    )
    print(f"submitted {job}", flush=True)
    try:
        status = asyncio.run(follow(client, job))
    except KeyboardInterrupt:
        raise SystemExit(f"{job} is still running; `ray job stop {job}` ends it") from None
    print(f"{job}: {status}")
    raise SystemExit(status != JobStatus.SUCCEEDED)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        raise SystemExit(error) from None
