import statistics

import torch


def microseconds(run, batches):
    """A call, as the median of nine replays of a graph that holds one for each batch."""
    run(batches[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            run(batch)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(9):
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop))
    return statistics.median(samples) * 1000 / len(batches)
