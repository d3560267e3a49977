"""Ranks as forks of this process, which has imported torch already, joined by gloo."""

import datetime
import multiprocessing
import pickle
import tempfile
import traceback

import torch.distributed as dist


def on_ranks(ranks, function):
    """`function(rank)` on each, whose results it returns."""

    def run(rank, meeting, results):
        try:
            timeout = datetime.timedelta(seconds=60)
            dist.init_process_group("gloo", meeting, timeout, ranks, rank)
            results.send_bytes(pickle.dumps((function(rank), None)))
            dist.barrier()
        except BaseException:
            results.send_bytes(pickle.dumps((None, traceback.format_exc())))

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
        processes = [
            context.Process(target=run, args=(rank, f"file://{folder}/meeting", sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process in processes:
                process.start()
            assert all(receiver.poll(120) for receiver, _ in pipes), "a rank hangs"
            outcomes = [pickle.loads(receiver.recv_bytes()) for receiver, _ in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()
    assert not (errors := [error for _, error in outcomes if error]), errors[0]
    return [result for result, _ in outcomes]
