"""Runs a part of a benchmark apart, so that it inherits no other part's heap, which would hide a leak."""

import multiprocessing


def in_own_process(function, *arguments, start_method="forkserver"):
    context = multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe()
    (process := context.Process(target=_answer, args=(theirs, function, arguments))).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def _answer(pipe, function, arguments) -> None:
    pipe.send(function(*arguments))
