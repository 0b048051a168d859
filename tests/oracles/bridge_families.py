"""python bridge_families.py STAND_IN...

Imports Megatron-Bridge once, with those modules of `bridge/`. Then each line of stdin is a job in
JSON, for a function of `bridge/jobs.py` on forked ranks. Each is answered by `ok` or `FAIL`.
"""

import contextlib
import gc
import json
import signal
import sys
import warnings

warnings.simplefilter("ignore")

from tests.oracles import judging, trainer_jobs
from tests.oracles.bridge import imports


def serve():
    imports.start(sys.argv[1:])
    from tests.oracles.bridge import jobs

    def on_rank(rank, ranks, store, job):
        sys.stdout = sys.stderr
        signal.alarm(600)  # A rank may wait for another for ever.
        with_queue(rank)
        trainer_jobs.join_ranks(job["layout"], rank, ranks, store)
        getattr(jobs, job["do"])(job)
        jobs.torch.distributed.barrier()

    with_queue = trainer_jobs.forked_queues()
    gc.freeze()  # Megatron collects garbage in each save, which would copy all that is imported.
    print("ready", file=answers, flush=True)
    for job in map(json.loads, sys.stdin):
        tp, pp, ep = (job["layout"].get(axis, 1) for axis in ("tp", "pp", "ep"))
        job["layout"]["etp"] = job["judge"]["settings"].get("expert_tensor_parallel_size", tp)
        ranks = pp * max(tp, job["layout"]["etp"] * ep)
        with contextlib.redirect_stdout(answers):
            judging.holds(job["do"], ranks, on_rank, job)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    serve()
