"""Runs programs in another process."""

import contextlib
import multiprocessing

from .comparison import Outcome, compare


def settings_of(options):
    """What `compare` takes beside a program."""
    return (
        options.backend,
        options.target,
        options.through_explicit,
        options.retile,
        options.divide,
        options.also_emulate,
    )


def serve(connection, *settings):
    with contextlib.suppress(EOFError):  # the parent has ended
        while True:
            connection.send(compare(connection.recv(), *settings))


class Worker:
    """A process that runs programs. One that crashes, hangs or has met a fault of the GPU is replaced."""

    def __init__(self, options):
        self.options = options
        self.process = None

    def run(self, source):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            arguments = theirs, *settings_of(self.options)
            self.process = context.Process(target=serve, args=arguments, daemon=True)
            self.process.start()
            theirs.close()
        self.connection.send(source)
        try:
            if self.connection.poll(self.options.timeout):
                outcome = self.connection.recv()
                if not (outcome.failure and self.options.backend == "gpu"):
                    return outcome
            else:
                outcome = Outcome(f"timeout: no answer in {self.options.timeout} s")
        except EOFError:
            self.process.join()
            outcome = Outcome(f"crash: exit code {self.process.exitcode}")
        self.process.kill()
        self.process = None
        return outcome
